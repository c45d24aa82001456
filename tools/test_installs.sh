#!/usr/bin/env bash
# Installs the latest commit in each of three ways, every time into a new environment and with the
# checkout deleted afterwards, and runs the main job there. The `python` on PATH builds the wheel
# and the sdist, so it needs requirements.txt and requirements-dev.txt.
#
#   tools/test_installs.sh [wheel] [sdist] [git]
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
readonly checkout work
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

pip_install() { env/bin/python -m pip install --quiet --no-compile "$@"; }

# Built here, and installed where nothing is, so that its own metadata must bring torch and pyarrow.
install_wheel() {
  python -m pip wheel --quiet --no-build-isolation --no-deps --wheel-dir dist ./clone
  rm -rf clone
  pip_install dist/*.whl
}

# Built against a torch that the user already has, somewhere else, on a machine without nvcc.
install_sdist() {
  (cd clone && python -c 'from setuptools import build_meta; build_meta.build_sdist("../dist")' >/dev/null)
  rm -rf clone
  local -r site='import sysconfig; print(sysconfig.get_path("purelib"))'
  python -c "$site" >"$(env/bin/python -c "$site")/existing.pth"
  env/bin/python -m pip uninstall --quiet --yes setuptools
  pip_install -r "$checkout/requirements.txt"
  CMAKE_ARGS=-DSPARSELOOM_NVCC=OFF pip_install --no-build-isolation dist/*.tar.gz
  if ldd env/lib/*/site-packages/sparseloom/lib/libsparseloom.so | grep c10_cuda; then return 1; fi
  (cd "$checkout" && CUDA_VISIBLE_DEVICES='' "$work/env/bin/python" -m pytest -q \
    --ignore=tests/python/{training,test_docs.py,test_releases.py})
}

install_git() {
  pip_install "git+file://$work/clone"
  rm -rf clone
}

(($# > 0)) || set -- wheel sdist git
for way in "$@"; do
  echo "== $way"
  rm -rf clone dist env job
  git clone --quiet "$checkout" clone
  python -m venv env
  "install_$way"
  env/bin/python "$checkout/tools/check_install.py" job
done
