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
  - tutorial.md
  - Guides:
      - guides/flax-layers.md
      - guides/from-nnx.md
      - guides/from-brainpy.md
      - guides/fine-tune.md
      - guides/mixed-precision.md
      - guides/change-a-model.md
      - guides/shard.md
      - guides/simulate.md
      - guides/posterior.md
      - guides/other-libraries.md
      - guides/checkpoints.md
      - guides/orbax.md
      - guides/cluster.md
      - guides/model-files.md
      - guides/inspect.md
      - guides/retracing.md
  - Explanation:
      - explanation/state.md
      - explanation/transforms.md
      - explanation/durability.md
      - explanation/performance.md
      - explanation/internals.md
  - Reference:
      - reference/api.md
      - reference/errors.md
      - reference/limits.md
      - reference/examples.md
      - reference/cli.md
      - reference/checkpoint-format.md
      - reference/model-format.md
      - reference/upgrading.md
      - reference/contributing.md
