#!/usr/bin/env bash
# Makes an environment for a peer that needs another torch than ours, or none.
#
#   benchmarks/install_peer.sh dgl|fbgemm|mkl|pyg_lib FOLDER
set -euo pipefail

readonly peer=$1 folder=$2
trap 'rm -rf "$folder"; echo "$peer does not install here, so the benchmarks leave it out." >&2' ERR

from_pip() {
  "${PYTHON:-python3}" -m venv "$folder"
  "$folder/bin/python" -m pip install --quiet --no-compile "$@"
}

set -E
case $peer in
  dgl) from_pip 'dgl==2.1.*' 'torch==2.2.1' 'torchdata==0.7.*' 'numpy<2' pandas pydantic pyyaml 'setuptools<80' ;;
  fbgemm) from_pip 'fbgemm-gpu-cpu==1.9.*' 'torch==2.14.*' numpy ;;
  mkl) from_pip mkl numpy scipy ;;
  pyg_lib) micromamba create --quiet --yes --prefix "$folder" --channel conda-forge 'pyg-lib=0.4.*=cpu*' numpy ;;
esac
