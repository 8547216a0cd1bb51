name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  stage:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        stage: [readme, lint, newest, oldest, no_flax, openpi, extras, gpu, docs, notebooks, workflows, install]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # .ci/run clones this checkout.
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.10
            3.13
            3.11
      - if: matrix.stage == 'workflows'
        uses: mamba-org/setup-micromamba@v2
      - name: Allow the two-process test its network namespace
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run ${{ matrix.stage }}

  bazel:
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm # It uses Debian's Bazel.
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$PWD"
      - run: .ci/run bazel
