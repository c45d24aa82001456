"""Builds against the installed torch and checks it on a GPU, offline. See docs/cuda-tests.md.

It goes on after a failure, ends within its time limit, and writes each stage's result as it comes.
"""

import argparse
import importlib.util
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
STAGED = ROOT / "build" / "staged"
BUILD = ROOT / "build" / "gpu-check"
STAGED_PACKAGES = ["nlohmann-json", "pytest", "pytest-xdist", "hypothesis"]
BENCHMARKS = ["ops", "fbgemm", "attention", "embeddings", "gradients"]
CORES = len(os.sched_getaffinity(0))
LINES_KEPT = 60

Command = Sequence[str | Path]


class Stage(NamedTuple):
    commands: list[Command]
    seconds: float  # at most, so that one that hangs leaves time for the others
    modules: Sequence[str] = ()
    programs: Sequence[str] = ()
    needs_gpu: bool = True
    environment: Sequence[tuple[str, str]] = ()


def has_module(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def pytest(*arguments: str, workers: int = min(CORES, 12)) -> list[str]:
    parallel = ["-n", str(workers)] if workers > 1 and has_module("xdist") else []
    options = [
        "-q",
        "--tb=short",
        "-rfE",
        "--continue-on-collection-errors",
        "-m",
        "gpu and not slow",
    ]
    return [sys.executable, "-m", "pytest", *options, *parallel, *arguments]


def tests(seconds: float, *arguments: str, modules: Sequence[str] = ()) -> Stage:
    return Stage(
        [pytest(*arguments)],
        seconds,
        ["pytest", "hypothesis", *modules],
        environment=[("OMP_NUM_THREADS", "1")],
    )


def sanitizer(tool: str) -> Stage:
    """Only our kernels are instrumented, on the tests that reach every strategy of each."""
    options = ["--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=sparseloom"]
    chosen = "float32_matches or step_matches or split_rows or (bad_index and not later_call)"
    command = [
        "compute-sanitizer",
        *options,
        *pytest("tests/python/test_cuda.py", "-k", chosen, workers=1),
    ]
    # Torch's cache of memory would hide an overrun from one tensor into the next.
    uncached = [("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")]
    return Stage([command], 90, ["pytest", "hypothesis"], ["compute-sanitizer"], True, uncached)


def build(with_trainer: bool) -> Stage:
    configure: Command = [
        *("cmake", "-S", ROOT, "-B", BUILD, "--no-warn-unused-cli"),
        *(["-G", "Ninja"] if shutil.which("ninja") else []),
        f"-DPython_EXECUTABLE={sys.executable}",
        "-DSPARSELOOM_CUDA=ON",
        f"-DSPARSELOOM_TRAINER={'ON' if with_trainer else 'OFF'}",
        "-DFETCHCONTENT_FULLY_DISCONNECTED=ON",
    ]
    commands: list[Command] = [
        configure,
        ["cmake", "--build", BUILD, "--parallel", str(CORES)],
        [sys.executable, "-c", "import sparseloom"],
    ]
    return Stage(commands, float("inf"), ["torch"], ["cmake", "nvcc"], needs_gpu=False)


def all_stages(with_trainer: bool) -> dict[str, Stage]:
    """The most telling come first."""
    bench = [sys.executable, "benchmarks/bench_cuda.py"]
    not_compiled = "not (compil or export or public_ops)"
    trainer = [
        "tests/python/test_cuda.py::test_trainer_learns",
        "tests/python/training/model/test_layers.py",
    ]
    return {
        "dependencies": Stage(
            [
                [
                    sys.executable,
                    "-m",
                    "pip",
                    "install",
                    "--quiet",
                    "--upgrade",
                    "--no-compile",
                    "--target",
                    STAGED,
                    *STAGED_PACKAGES,
                ]
            ],
            float("inf"),
            needs_gpu=False,
        ),
        "build": build(with_trainer),
        "kernels": tests(90, "tests/python/test_cuda.py", "-k", "not trainer"),
        "embeddings": tests(
            120, "tests/python/embedding", "-k", not_compiled, modules=["safetensors"]
        ),
        "sparse": tests(120, "tests/python/sparse", "-k", not_compiled, modules=["scipy"]),
        "memcheck": sanitizer("memcheck"),
        "trainer": tests(90, *trainer, modules=["pyarrow", "pandas", "safetensors"]),
        "racecheck": sanitizer("racecheck"),
        "compile": tests(
            120,
            "tests/python/sparse",
            "tests/python/embedding",
            "-k",
            "compil or export or public_ops",
            modules=["scipy", "safetensors"],
        ),
        **{
            f"bench-{part}": Stage([[*bench, "--only", part]], 150, ["scipy", "torch_geometric"])
            for part in BENCHMARKS
        },
    }


def what_is_missing(stage: Stage, has_gpu: bool, is_built: bool) -> str | None:
    missing = [name for name in stage.modules if not has_module(name)]
    missing += [name for name in stage.programs if shutil.which(name) is None]
    if stage.needs_gpu:
        missing += ["a GPU"] * (not has_gpu) + ["the build"] * (not is_built)
    return ", ".join(missing) or None


def run(stage: Stage, log: Path, deadline: float) -> str:
    environment = os.environ | dict(stage.environment)
    with log.open("w") as output:
        for command in stage.commands:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                if process.wait(max(deadline - time.monotonic(), 0)) != 0:
                    return "failed"
            except subprocess.TimeoutExpired:
                return "timed out"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
    return "passed"


def processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def describe_gpu() -> str:
    """Empty if there is none."""
    program = "import torch; print(torch.cuda.get_device_name(), 'with torch', torch.__version__)"
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=False
    )
    return result.stdout.strip()


def main() -> None:
    started = time.monotonic()
    names = list(all_stages(with_trainer=False))
    benchmarks = [name for name in names if name.startswith("bench-")]
    checks = [name for name in names if name not in ("dependencies", *benchmarks)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", default=checks, help=" ".join(names))
    parser.add_argument("--results", type=Path, default=BUILD / "results.json")
    parser.add_argument("--seconds", type=float, default=570, help="the limit for all stages")
    arguments = parser.parse_args()
    chosen = [
        each for name in arguments.stages for each in (benchmarks if name == "bench" else [name])
    ]
    if unknown := set(chosen) - set(names):
        parser.error(f"a stage must be one of {', '.join(names)}, but is {unknown.pop()}")

    sys.path.append(str(STAGED))
    paths = os.environ.get("PYTHONPATH"), ROOT / "torch_ext", STAGED
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
    os.environ["PATH"] = os.pathsep.join(
        [str(Path(sys.executable).parent), os.environ["PATH"], str(toolkit)]
    )
    os.environ["PYTHONUNBUFFERED"] = "1"
    stages = all_stages(with_trainer=has_module("pyarrow") and not set(benchmarks) & set(chosen))

    for folder in BUILD, arguments.results.parent:
        folder.mkdir(parents=True, exist_ok=True)
    gpu = describe_gpu()
    results: dict[str, dict[str, object]] = {}
    for name in chosen:
        stage, begin, used = stages[name], time.monotonic(), processor_seconds()
        deadline = min(begin + stage.seconds, started + arguments.seconds)
        is_built = "build" not in results or results["build"]["result"] == "passed"
        missing = "time" if begin >= deadline else what_is_missing(stage, bool(gpu), is_built)
        log = BUILD / f"{name}.log"
        outcome = f"skipped, for lack of {missing}" if missing else run(stage, log, deadline)
        lines = [] if missing else log.read_text(errors="replace").splitlines()
        results[name] = {
            "result": outcome,
            "seconds": round(time.monotonic() - begin),
            "processor_seconds": round(processor_seconds() - used),
            "output": lines[-LINES_KEPT:]
            if outcome == "passed" and name not in benchmarks
            else lines[-100 * LINES_KEPT :],
        }
        arguments.results.write_text(json.dumps({"gpu": gpu, "stages": results}, indent=1) + "\n")
        shown = lines if name in benchmarks else lines[-1 if outcome == "passed" else -10 :]
        print(
            *shown,
            f"gpu-check: {name} {outcome} ({results[name]['seconds']} s)",
            sep="\n",
            flush=True,
        )

    outcomes = [str(each["result"]) for each in results.values()]
    # A missing tool is excused, but a check that had no GPU or no time has not passed.
    excused = [
        each.startswith("skipped") and not ("a GPU" in each or each.endswith(("time", "the build")))
        for each in outcomes
    ]
    sys.exit(
        not all(
            each == "passed" or is_excused
            for each, is_excused in zip(outcomes, excused, strict=True)
        )
    )


if __name__ == "__main__":
    main()
