#!/usr/bin/env bash
# Installs sparseloom in two ways, each into a new environment outside the checkout, and runs the
# first tutorials there: the checkout's wheel, and its latest commit by a git URL. The `python` on
# PATH builds the wheel, so it needs requirements.txt and requirements-wheel.txt.
#
#   tools/test_installs.sh [wheel] [git]
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
readonly checkout work
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

pip_install() { env/bin/python -m pip install --quiet --no-compile "$@"; }

# It is installed where nothing is, so its metadata must bring torch and pyarrow.
install_wheel() {
  python "$checkout/tools/build_wheel.py" dist
  PATH=$work/env/bin pip_install dist/*manylinux*.whl
  if ldd env/lib/*/site-packages/sparseloom/lib/*.so | grep -e "$checkout" -e 'not found'; then return 1; fi
}

# As on a machine without nvcc.
install_git() {
  git clone --quiet "$checkout" clone
  CMAKE_ARGS=-DSPARSELOOM_NVCC=OFF pip_install "git+file://$work/clone"
  rm -rf clone
  if ldd env/lib/*/site-packages/sparseloom/lib/libsparseloom.so | grep c10_cuda; then return 1; fi
}

check_sdist() {
  git clone --quiet "$checkout" source
  python -m build --sdist --no-isolation --outdir . source >/dev/null 2>&1
  tar tf sparseloom-*.tar.gz | cut -d/ -f2- >listed
  if git -C source ls-files ':!:.*' | grep -vxFf listed; then
    echo "The sdist lacks those files." >&2 && return 1
  fi
}

check_sdist
(($# > 0)) || set -- wheel git
for way in "$@"; do
  echo "== $way"
  rm -rf env
  python -m venv env
  "install_$way"
  env/bin/python "$checkout/tools/check_install.py"
done
