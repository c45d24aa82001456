#!/usr/bin/env bash
# Builds and tests with the oldest torch that we support, and with the newest but without nvcc.
# Each build has its own environment and package under build/, so the checkout's are left alone.
#
#   tools/test_builds.sh [oldest] [without-nvcc]
set -euo pipefail
cd "$(dirname "$0")/.."

readonly python=${PYTHON:-python3}
readonly work=${SPARSELOOM_BUILDS_DIR:-$PWD/build/compatibility}

# Arguments: the build's name, the requirement for torch, then options for CMake.
build_and_test() {
  local dir=$work/$1 torch=$2
  shift 2
  [[ -d $dir/venv ]] || "$python" -m venv "$dir/venv"
  local -x PATH=$dir/venv/bin:$PATH PYTHONPATH=$dir/package
  python -m pip install --quiet --upgrade "$torch" -r requirements.txt -r requirements-dev.txt

  mkdir -p "$dir/package"
  tar -C torch_ext --exclude=lib --exclude=bin -c sparseloom | tar -C "$dir/package" -x
  cmake -S . -B "$dir/build" -G Ninja -DPython_EXECUTABLE="$dir/venv/bin/python" \
    -DSPARSELOOM_PACKAGE_DIR="$dir/package/sparseloom" "$@"
  cmake --build "$dir/build" --parallel "$(nproc)"

  "$dir/package/sparseloom/bin/sparseloom" info
  python -m pytest -q --ignore tests/python/trainer
}

build_oldest() { build_and_test oldest 'torch==2.11.*'; }

build_without_nvcc() {
  # An empty result of the search is what a machine without the CUDA Toolkit gives.
  CUDA_VISIBLE_DEVICES='' build_and_test without-nvcc torch -DSPARSELOOM_NVCC=OFF
  grep -q '^SPARSELOOM_CUDA:BOOL=OFF' "$work/without-nvcc/build/CMakeCache.txt"
}

(($# > 0)) || set -- oldest without-nvcc
for name in "$@"; do
  case $name in
    oldest) build_oldest ;;
    without-nvcc) build_without_nvcc ;;
    *)
      echo "test_builds: a build must be oldest or without-nvcc, but is '$name'" >&2
      exit 2
      ;;
  esac
done
