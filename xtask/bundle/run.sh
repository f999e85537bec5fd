#!/usr/bin/env bash
# Runs the bundle's programs. Needs an NVIDIA driver, and PyTorch and pip for the Python parts.
set -uo pipefail

usage() {
  cat <<'TEXT'
usage: run.sh COMMAND

  test [FILTER...]      The Rust tests, on the CPU and the GPU. `test gpu` runs the GPU's alone.
  sanitize [FILTER...]  The small GPU tests, under compute-sanitizer.
  demo [OPTIONS]        The demo, on the bundle's layers too if it has any.
  c-example             The C and C++ examples, on the static and the shared library, and the
                        program that was built on the released header.
  install               Installs the bundle's wheels into the folder `site`, as the next two do.
  python [OPTIONS]      The tests of fp8_torch. Options go to pytest.
  bench [NAME] [...]    The benchmarks against the peers. `bench --help` lists them.
  program NAME [...]    A Rust benchmark or example. With no name, lists them.

  FP8_EMULATE_ARCH  80 or 89: a Hopper runs the code for Ampere or Ada. Add `--skip backends::`.
  FP8_TIMEOUT       Seconds that a command may take (300). Reruns get as long again.
  FP8_TEST_TIMEOUT  Seconds for a test that is rerun alone (30).
  FP8_RESULTS       The folder for logs and CSV files (./results).
  FP8_SANITIZER     compute-sanitizer's tool (memcheck).
  PYTHON            The interpreter that has PyTorch (python3).
TEXT
}

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
tests=$here/test/all
python=${PYTHON:-python3}
export FP8_RESULTS=${FP8_RESULTS:-results}
export PYTHONPATH=$here/site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

# Rust programs look for cuBLASLt and cuDNN among Python's packages, after any CUDA toolkit. Naming
# the interpreter's wheels makes the tests and the benchmarks use the same libraries.
packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))' 2>/dev/null)
for library in "$packages"/nvidia/{cu13,cublas}/lib/libcublasLt.so.*; do
  [[ -f $library ]] && export FP8_CUBLASLT_PATH=${FP8_CUBLASLT_PATH:-$library}
done
for library in "$packages"/nvidia/cudnn/lib/libcudnn.so.*; do
  [[ -f $library ]] && export FP8_CUDNN_PATH=${FP8_CUDNN_PATH:-$library}
done

limited() {
  timeout --verbose --kill-after=5 "${FP8_TIMEOUT:-300}" "$@"
}

# Runs one GPU test in a process of its own. Prints its output only if it fails.
run_alone() {
  local output
  if output=$(timeout --verbose --kill-after=2 "${FP8_TEST_TIMEOUT:-30}" \
    "$1" --ignored --exact --nocapture --quiet "$2" 2>&1); then
    echo "passes alone: $2"
  else
    printf 'FAILS ALONE: %s\n%s\n\n' "$2" \
      "$(grep -Ev '^(running |test result|failures:|note: run with|$)' <<<"$output" | head -n 12)"
  fi
}
export -f run_alone

# One device fault fails every later test of its process, and a hang or a crash ends them all. So
# each GPU test that did not pass gets a second run, alone, which shows the ones at fault.
rerun_gpu_tests() {
  local log=$1
  shift
  comm -23 <("$tests" --ignored --list "$@" | sed -n 's/: test$//p' | sort) \
    <(sed -n 's/^test \([^ ]*\) .*\.\.\. ok$/\1/p' "$log" | sort) |
    limited xargs --no-run-if-empty --max-procs=8 --max-args=1 bash -c 'run_alone "$@"' - "$tests"
}

run_tests() {
  local log=$FP8_RESULTS/test.log reruns=$FP8_RESULTS/test-reruns.log
  mkdir -p "$FP8_RESULTS"
  if limited "$tests" --include-ignored "$@" >"$log" 2>&1; then
    grep '^test result' "$log"
    if grep -q '^running 0 tests' "$log"; then
      echo "error: no test matches: $*" >&2
      return 1
    fi
    return 0
  fi
  grep -E -A 4 "^thread .* panicked" "$log" | head -n 40
  rerun_gpu_tests "$log" "$@" >"$reruns"
  grep -v '^passes alone' "$reruns"
  grep -E '^(test result|timeout:)' "$log" || echo "the tests crashed: $(tail -n 3 "$log")"
  echo "Alone, $(grep -c '^FAILS ALONE' "$reruns") GPU tests fail and" \
    "$(grep -c '^passes alone' "$reruns") pass. The whole output is in $log and $reruns."
  return 1
}

sanitize() {
  # The tests of bad input make CUDA calls fail on purpose, so those are not reported.
  limited compute-sanitizer --tool "${FP8_SANITIZER:-memcheck}" --error-exitcode 1 \
    --report-api-errors no --print-limit 20 "$tests" --ignored --quiet --skip large "$@"
}

demo() {
  limited "$here/bin/fp8-demo" "$@" || return
  if [[ -f $here/layers.safetensors && " $* " != *" --weights"* ]]; then
    limited "$here/bin/fp8-demo" --weights "$here/layers.safetensors" "$@"
  fi
}

# Installs the bundle's wheels into `site`, once. Commands that run at the same time wait for it.
install_wheels() (
  flock 9
  [[ -e $here/site/installed ]] && return
  "$python" -m pip install --quiet --no-index --no-deps --no-cache-dir --disable-pip-version-check \
    --root-user-action=ignore --upgrade --target "$here/site" "$here"/wheels/*.whl &&
    touch "$here/site/installed"
) 9<"$here/wheels"

bench() {
  install_wheels && limited "$python" "$here/benchmarks" "$@"
}

python_tests() {
  install_wheels && cd "$here/python-tests" &&
    limited "$python" -m pytest -q -p no:cacheprovider "$@"
}

c_programs() {
  limited "$here/c/bin/gemm" && limited "$here/c/bin/decode" && limited "$here/c/bin/released" --gpu
}

program() {
  local path
  for path in "$here"/{bench,example,bin}/"${1:-}"; do
    if [[ -f $path ]]; then
      limited "$path" "${@:2}"
      return
    fi
  done
  echo "The programs are: $(find "$here"/{bench,example,bin} -type f -printf '%f ' 2>/dev/null)"
  [[ $# == 0 ]]
}

command=${1:-help}
shift
case $command in
  test) run_tests "$@" ;;
  sanitize | demo | bench | program) "$command" "$@" ;;
  c-example) c_programs ;;
  install) install_wheels ;;
  python) python_tests "$@" ;;
  help | --help | -h) usage ;;
  *) usage >&2 && exit 2 ;;
esac
