# The checks that take long, and those that find out when a dependency's release breaks statevar.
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
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        session: [tests, prerelease, slow, verified, buckets, kills, law]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.x"
          check-latest: true
      - run: sudo apt-get update && sudo apt-get install -y graphviz
      - run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0 # for `unshare`
      - run: python -m pip install "nox[uv]"
      - run: nox -s ${{ matrix.session }}
        env:
          STATEVAR_FAULT_STRIDE: "1"
