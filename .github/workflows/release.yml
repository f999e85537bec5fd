# Builds the wheel and the C package for a tag such as v0.1.0, and attaches them to a draft release.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

jobs:
  build:
    # The binaries need a C library at least as new as this one.
    runs-on: ubuntu-22.04
    timeout-minutes: 90
    env:
      FP8_CUDA_ARCHS: all
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check that the tag is the crates' version
        run: test "v$(cargo pkgid fp8-sys | sed 's/.*[#@]//')" = "$GITHUB_REF_NAME"
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install --constraint .ci/requirements.txt auditwheel maturin patchelf wheel
      - run: cargo xtask wheel --out target/assets
      - name: Pack the C package
        run: |
          name=fp8-${GITHUB_REF_NAME#v}-linux-x86_64
          cargo xtask dist --prefix "target/$name"
          tar --create --xz --file "target/assets/$name.tar.xz" --directory target "$name"
      - run: gh release create "$GITHUB_REF_NAME" --draft --notes-file CHANGELOG.md target/assets/*
        env:
          GH_TOKEN: ${{ github.token }}
