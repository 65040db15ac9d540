name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  nox:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", sessions: lowest }
          - { python: "3.x", sessions: tests }
          - { python: "3.x", sessions: buckets }
          - { python: "3.x", sessions: lint layers types docs package }
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the package session installs from this clone
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: sudo apt-get update && sudo apt-get install -y graphviz
      - run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0 # for `unshare`
      - run: python -m pip install "nox[uv]"
      - run: nox -s ${{ matrix.sessions }}
