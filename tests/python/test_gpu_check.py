"""The choice of GPUs to compile for, and the runner of the checks on a borrowed one."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT

CMAKE = shutil.which("cmake", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")


@pytest.mark.skipif(CMAKE is None, reason="needs CMake")
@pytest.mark.parametrize(
    ("asked", "found", "chosen"),
    [
        ("8.6;9.0a 10.0+PTX", "7.5", "86-real;90a-real;100"),
        ("", "9.0\\n9.0\\n7.5", "90-real;75-real"),
        ("", "No devices were found", "75-real;80-real;90"),
        ("Ampere", "9.0", None),
    ],
)
def test_architectures(tmp_path, asked, found, chosen):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{found}\\n'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    environment = os.environ | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "TORCH_CUDA_ARCH_LIST": asked,
    }
    command = [CMAKE, "-P", ROOT / "cmake/CudaArchitectures.cmake"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stdout == (f"-- {chosen}\n" if chosen else "")
    assert (result.returncode == 0) == (chosen is not None)


def test_the_check_goes_on_after_a_failure_and_a_hang(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    import gpu_check

    results = tmp_path / "results.json"

    def stage(program, seconds=30, **needs):
        return gpu_check.Stage([[sys.executable, "-c", program]], seconds, **needs)

    stages = {
        "fails": stage("raise SystemExit('why')"),
        "hangs": stage("import time; time.sleep(600)", 0.2),
        "lacks": stage("", programs=["no-such-tool"]),
        "reads": stage(f"import json; print(*json.load(open({str(results)!r}))['stages'])"),
    }
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(gpu_check, "BUILD", tmp_path)
    monkeypatch.setattr(gpu_check, "all_stages", lambda with_trainer: stages)

    def run(gpu, *names):
        monkeypatch.setattr(gpu_check, "describe_gpu", lambda: gpu)
        monkeypatch.setattr(sys, "argv", ["gpu_check", *names, "--results", str(results)])
        with pytest.raises(SystemExit) as ending:
            gpu_check.main()
        found = json.loads(results.read_text())["stages"].values()
        return ending.value.code, [(each["result"], each["output"]) for each in found]

    lacks = "skipped, for lack of no-such-tool", []
    assert run("a GPU") == (
        1,
        [("failed", ["why"]), ("timed out", []), lacks, ("passed", ["fails hangs lacks"])],
    )
    assert run("a GPU", "lacks") == (0, [lacks])
    assert run("", "reads") == (1, [("skipped, for lack of a GPU", [])])
