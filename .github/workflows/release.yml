# Publishes the packages of a tag such as v0.3.0. PyPI must trust this workflow first.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    # The packages need a glibc as new as this one.
    container: rust:1.95-bookworm
    steps:
      - uses: actions/checkout@v5
      # For a shader compiler that is newer than Debian 12's.
      - uses: mamba-org/setup-micromamba@v2
      - run: scripts/package
      - name: Check that the tag is the version
        run: ls target/dist/snapserve-"${GITHUB_REF_NAME#v}"-*.whl
      - uses: actions/upload-artifact@v5
        with:
          name: dist
          path: target/dist

  check:
    needs: build
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v6
        with:
          name: dist
          path: target/dist
      - run: sudo scripts/check-package

  publish:
    needs: check
    runs-on: ubuntu-24.04
    environment: release
    permissions:
      contents: write
      id-token: write
    steps:
      - uses: actions/download-artifact@v6
        with:
          name: dist
          path: dist
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
      # PyPI would take it for a source distribution.
      - run: rm dist/*.tar.gz
      - uses: pypa/gh-action-pypi-publish@release/v1
