#!/usr/bin/env bash
# Builds against the installed torch and tests on a real GPU, with no network. See docs/cuda.md.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly all_stages=(build tests gradcheck memcheck racecheck trainer bench)
readonly python=${PYTHON:-python3}
readonly staged=$PWD/build/staged
readonly build_dir=$PWD/build/gpu-check
export PYTHONPATH=$PWD/torch_ext${PYTHONPATH:+:$PYTHONPATH}:$staged

fail() {
  echo "gpu-check: $*" >&2
  exit 2
}

require_gpu() {
  "$python" -c '
import sys, torch
if not torch.cuda.is_available():
    sys.exit(1)
print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")' ||
    fail "torch sees no GPU, so this stage would test nothing"
}

has_module() {
  "$python" -c 'import importlib.util as u, sys; sys.exit(u.find_spec(sys.argv[1]) is None)' "$1"
}

# Prints the path of a program of the CUDA Toolkit.
toolkit_program() {
  PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v "$1" ||
    fail "$1 is not on PATH or in CUDA_HOME"
}

# The only stage that needs the network. Run it beforehand, and copy build/staged with the checkout.
stage_dependencies() {
  "$python" -m pip install --quiet --upgrade --target "$staged" nlohmann-json pytest hypothesis safetensors
}

stage_build() {
  has_module torch || fail "torch is not installed for $python; set PYTHON to one that has it"
  local trainer=ON
  if ! has_module pyarrow; then
    echo "gpu-check: pyarrow is not installed, so the trainer is left out" >&2
    trainer=OFF
  fi
  cmake -S . -B "$build_dir" -DPython_EXECUTABLE="$("$python" -c 'import sys; print(sys.executable)')" \
    -DSPARSELOOM_CUDA=ON -DSPARSELOOM_TRAINER=$trainer -DFETCHCONTENT_FULLY_DISCONNECTED=ON \
    --no-warn-unused-cli
  cmake --build "$build_dir" --parallel "$(nproc)"
  "$python" -c 'import sparseloom'
}

# The `device` fixture puts "cuda" in the name of each test that uses the GPU.
# The tests that are left out need more packages; `make test` runs them on the GPU too.
readonly pytest=(-m pytest -q --ignore=tests/python/{training,test_docs.py,test_releases.py})
readonly gradient_tests="gradcheck or gradgradcheck"

stage_tests() {
  require_gpu
  "$python" "${pytest[@]}" -k "cuda and not (trainer or $gradient_tests)"
}

stage_gradcheck() {
  require_gpu
  "$python" "${pytest[@]}" -k "cuda and ($gradient_tests)"
}

# Only our kernels are instrumented, on the tests that reach every strategy of each.
run_sanitizer() {
  require_gpu
  local sanitizer
  sanitizer=$(toolkit_program compute-sanitizer)
  # Torch's cache of memory would hide an overrun from one tensor into the next.
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 "$sanitizer" --tool "$1" --error-exitcode 1 \
    --kernel-name kernel_substring=sparseloom \
    "$python" "${pytest[@]}" tests/python/test_cuda.py \
    -k "(matches_the_cpu or bad_index) and not later_call"
}

stage_memcheck() { run_sanitizer memcheck; }
stage_racecheck() { run_sanitizer racecheck; }

stage_trainer() {
  require_gpu
  has_module pyarrow || fail "the trainer needs pyarrow"
  "$python" "${pytest[@]}" -m slow -k "cuda and training"
  "$python" -m pytest -q -k cuda tests/python/training/{model/test_layers,train/test_training}.py
}

stage_bench() {
  require_gpu
  has_module torch_geometric || fail "the benchmarks need torch_geometric"
  "$python" benchmarks/bench_cuda.py
}

stages=("$@")
((${#stages[@]} > 0)) || stages=("${all_stages[@]}")
for stage in "${stages[@]}"; do
  declare -F "stage_$stage" >/dev/null ||
    fail "a stage must be one of: dependencies ${all_stages[*]}; but is '$stage'"
done
for stage in "${stages[@]}"; do
  echo "gpu-check: $stage"
  SECONDS=0
  "stage_$stage"
  echo "gpu-check: $stage passed in $SECONDS s"
done
