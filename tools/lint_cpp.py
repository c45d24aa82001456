"""Runs clang-tidy on the given C++ files, or on all that the build compiles."""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build"
# Clang has no OpenMP header of its own here.
GCC_ONLY = re.compile(r"-Winvalid-pch|-fopenmp\b|-Werror\b|-o \S+|-c \S+")


def compile_flags() -> dict[Path, list[str]]:
    """One command for each file; for a CPU kernel, the AVX2 one if there is one."""
    flags: dict[Path, list[str]] = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        # Passed this way, the precompiled header is read as text; GCC's binary is of no use.
        command = entry["command"].replace(" -include ", " -Xclang -include -Xclang ")
        compiler, *arguments = shlex.split(GCC_ONLY.sub("", command))
        source = Path(entry["file"])
        is_unity_file = BUILD in source.parents and "Unity" in source.parts
        is_ours = BUILD not in source.parents or is_unity_file
        preferred = source not in flags or "-DCPU_CAPABILITY=AVX2" in arguments
        if is_ours and preferred and "nvcc" not in compiler:
            flags[source] = arguments
    return flags


def lint(source: Path, arguments: list[str]) -> bool:
    command = ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", str(source)]
    result = subprocess.run(
        [*command, "--", *arguments, "-w"], capture_output=True, text=True, check=False
    )
    if result.returncode != 0:
        print(f"{source} is not clean:", result.stdout, result.stderr, sep="\n", flush=True)
    return result.returncode == 0


def main() -> None:
    flags = compile_flags()
    sources = [Path(name).resolve() for name in sys.argv[1:]] or sorted(flags)
    if unknown := [str(source) for source in sources if source not in flags]:
        sys.exit(f"not compiled on their own by the build: {', '.join(unknown)}")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = list(pool.map(lambda source: lint(source, flags[source]), sources))
    print(f"clang-tidy: {sum(passed)} of {len(passed)} files are clean")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
