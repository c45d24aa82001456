"""Drives CMake, which is the only description of the build."""

import os
import shlex
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


class BuildWithCMake(build_ext):  # type: ignore[misc]
    def run(self) -> None:
        in_checkout = self.inplace or self.editable_mode
        build = ROOT / "build" if in_checkout else Path(self.build_temp).resolve()
        packages = ROOT / "torch_ext" if in_checkout else Path(self.build_lib).resolve()
        options = [
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DSPARSELOOM_PACKAGE_DIR={packages / 'sparseloom'}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        subprocess.run(["cmake", "-S", ROOT, "-B", build, "-G", "Ninja", *options], check=True)
        subprocess.run(["cmake", "--build", build], check=True)

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}


def built_against(package: str, parts: int) -> str:
    """A binary is tied to one minor version of torch and one major version of Arrow."""
    return f"{package}=={'.'.join(version(package).split('.')[:parts])}.*"


setup(
    ext_modules=[Extension("sparseloom.lib", sources=[])],
    cmdclass={"build_ext": BuildWithCMake},
    install_requires=[built_against("torch", 2), built_against("pyarrow", 1)],
)
