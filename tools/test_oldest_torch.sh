#!/usr/bin/env bash
# Builds and tests with the oldest torch that we support. The environment and the package have a
# folder of their own, so the checkout's are left alone. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly work=$PWD/build-oldest-torch
[[ -d $work/venv ]] || python3 -m venv "$work/venv"
export PATH=$work/venv/bin:$PATH PYTHONPATH=$work/package
python -m pip install --quiet 'torch==2.11.*' -r requirements.txt -r requirements-dev.txt

mkdir -p "$work/package"
tar -C torch_ext --exclude=lib --exclude=bin -c sparseloom | tar -C "$work/package" -x
TORCH_CUDA_ARCH_LIST=${TORCH_CUDA_ARCH_LIST:-8.0} cmake -S . -B "$work" -G Ninja -DPython_EXECUTABLE="$work/venv/bin/python" \
  -DSPARSELOOM_PACKAGE_DIR="$work/package/sparseloom"
cmake --build "$work" --parallel "$(nproc)"

"$work/package/sparseloom/bin/sparseloom" info
python -m pytest -q "$@"
