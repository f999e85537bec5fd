# Every check that needs no GPU.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      # The toolchain and the compiled kernels are filed by content, so an older cache is safe.
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/fp8/objects
            ~/.cache/fp8/toolchains
          key: kernels-${{ hashFiles('fp8-sys/**') }}
          restore-keys: kernels-
      # The lints are those of one version.
      - run: rustup toolchain install 1.95 --component clippy,rustfmt && rustup default 1.95
      - run: bash .ci/run
