site_name: statevar
site_description: Mutable state for JAX
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
            members_order: source
            filters: ["!^_"]
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - tour.md
  - State: [variables.md, modules.md, recipes.md, constrained.md, stack.md]
  - Computing: [transforms.md, python-state.md, errors.md, sharp-edges.md, libraries.md, shipping.md, flax.md, sharding.md, multi-process.md]
  - Storing: [checkpoints.md, clusters.md, model-files.md, checkpoint-format.md, model-format.md]
  - Looking inside: [reports.md, cli.md]
  - examples.md
  - performance.md
  - Coming from elsewhere: [from-brainpy.md, from-nnx.md]
  - api.md
  - Changing statevar: [internals.md, contributing.md]
