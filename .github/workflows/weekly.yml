# Finds out when a new release of a dependency breaks statevar, and before it is released if possible.
name: Weekly

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  nox:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        session: [tests, prerelease]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.x"
          check-latest: true
      - run: sudo apt-get update && sudo apt-get install -y graphviz
      - run: python -m pip install "nox[uv]"
      - run: nox -s ${{ matrix.session }}
