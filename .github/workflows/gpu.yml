# The tests on a Hopper, on a machine of our own. There is no `pull_request` trigger, so that a
# fork's code never runs there. A branch of this repository is tested when it is pushed.
name: GPU

on:
  push:
    branches: ["**"]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    if: ${{ !github.event.repository.fork }}
    runs-on: [self-hosted, linux, x64, hopper]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: cargo xtask test --gpu
      - name: compute-sanitizer
        env:
          # The tests of bad input make CUDA calls fail on purpose, so those are not reported.
          CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER: >-
            compute-sanitizer --tool memcheck --error-exitcode 1 --report-api-errors no
        run: cargo test --workspace --exclude xtask --features cuda --test all -- --ignored --skip large
      - name: compute-sanitizer, on the code for Ampere and Ada
        # racecheck is too slow for the whole suite, and `each_kernel` forces every GEMM kernel.
        run: |
          check() {
            CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER="compute-sanitizer --tool $1 --error-exitcode 1 --report-api-errors no" \
              cargo test --workspace --exclude xtask --features cuda --test all -- --ignored "${@:2}"
          }
          for architecture in 80 89; do
            export FP8_EMULATE_ARCH=$architecture
            check memcheck --skip large --skip backends::
            check racecheck families::each_kernel
          done
