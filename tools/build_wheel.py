"""Builds a manylinux wheel into the given folder, for the torch and pyarrow of this Python."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

ROOT = Path(__file__).resolve().parents[1]
# Torch and pyarrow bring these, and a process must have only one of each.
NOT_BUNDLED = ["libtorch*", "libc10*", "libgomp*", "libcudart*", "libarrow*", "libparquet*"]


def local_version() -> str:
    """Such as +torch2.16.cu13."""
    major, minor, *_ = torch.__version__.split(".")
    device = f"cu{torch.version.cuda.split('.')[0]}" if torch.version.cuda else "cpu"
    return f"+torch{major}.{minor}.{device}"


def architectures() -> str:
    """Torch's own. The newest has PTX too, which later GPUs compile."""
    # torch.cuda.get_arch_list() is empty on a machine with no GPU.
    found = re.findall(r"sm_(\d+)(\d[af]?)", torch._C._cuda_getArchFlags() or "")
    return " ".join(f"{major}.{minor}" for major, minor in found) + "+PTX"


def main() -> None:
    environment = os.environ | {"SPARSELOOM_LOCAL_VERSION": local_version()}
    if torch.version.cuda:
        environment["TORCH_CUDA_ARCH_LIST"] = architectures()
        environment["CMAKE_ARGS"] = "-DSPARSELOOM_CUDA=ON " + os.environ.get("CMAKE_ARGS", "")

    def run(*arguments: str | Path) -> None:
        subprocess.run([sys.executable, "-m", *arguments], env=environment, check=True)

    for stale in ROOT.glob("build/lib.*"):  # Setuptools would pack modules that are gone.
        shutil.rmtree(stale)
    with TemporaryDirectory() as folder:
        run("build", "--wheel", "--no-isolation", "--outdir", folder, ROOT)
        (wheel,) = Path(folder).glob("*.whl")
        exclusions = [f"--exclude={name}" for name in NOT_BUNDLED]
        run("auditwheel", "repair", *exclusions, "--wheel-dir", sys.argv[1], wheel)


if __name__ == "__main__":
    main()
