"""Drives CMake, which is the only description of the build."""

import os
import re
import shlex
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


def cmake(*arguments: str | Path) -> None:
    subprocess.run(["cmake", *arguments], check=True)


def build(folder: Path, *options: str) -> None:
    chosen = shlex.split(os.environ.get("CMAKE_ARGS", ""))
    python = f"-DPython_EXECUTABLE={sys.executable}"
    cmake("-S", ROOT, "-B", folder, "-G", "Ninja", python, *options, *chosen)
    # Ninja would start two more compilers than there are cores, each of up to 2 GB.
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(len(os.sched_getaffinity(0)))
    cmake("--build", folder, "--parallel", jobs)


class BuildWithCMake(build_ext):  # type: ignore[misc]
    def run(self) -> None:
        if self.inplace or self.editable_mode:
            build(ROOT / "build")
            return
        # Beside the checkout's own build folder, so that ccache finds the same relative paths.
        with TemporaryDirectory(prefix="build-", dir=ROOT) as folder:
            package = f"-DSPARSELOOM_PACKAGE_DIR={folder}/package"
            build(Path(folder), package, "-DSPARSELOOM_WHEEL=ON")
            cmake("--install", folder, "--strip", "--prefix", Path(self.build_lib, "sparseloom"))

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}


class WheelForAnyPython(bdist_wheel):  # type: ignore[misc]
    def get_tag(self) -> tuple[str, str, str]:
        """The binaries do not use Python's C interface."""
        return "py3", "none", super().get_tag()[2]


def own_version() -> str:
    (released,) = re.findall(r"sparseloom VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())
    return released + os.environ.get("SPARSELOOM_LOCAL_VERSION", "")


def built_against(package: str, parts: int) -> str:
    """A binary is tied to one minor version of torch and one major version of Arrow."""
    return f"{package}=={'.'.join(version(package).split('.')[:parts])}.*"


setup(
    version=own_version(),
    ext_modules=[Extension("sparseloom.lib", sources=[])],
    cmdclass={"build_ext": BuildWithCMake, "bdist_wheel": WheelForAnyPython},
    install_requires=[built_against("torch", 2), built_against("pyarrow", 1), "numpy"],
)
