# Publishes to PyPI when a tag such as v0.1.0 is pushed. It uses trusted publishing, so
# the project on PyPI must name this file and the environment "pypi".
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Check that the tag names this version
        run: grep -Fx "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml
      - name: Allow the two-process test its network namespace
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make test dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: out/dist

  publish:
    needs: build
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
