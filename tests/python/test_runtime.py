"""Instruction sets, threads and loading."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import sparseloom as sl
from matrices import OPERATIONS, Problem, random_matrix
from sparseloom._versions import BUILT_FOR
from support import ROOT

INSTRUCTION_SETS = ["DEFAULT", "AVX2", "AVX512"]
NATIVE = torch.backends.cpu.get_cpu_capability()
OLDER = INSTRUCTION_SETS[: INSTRUCTION_SETS.index(NATIVE)] if NATIVE in INSTRUCTION_SETS else []
KERNEL_TESTS = [
    *(f"sparse/test_{name}.py" for name in ("vectors", "against_dense", "semantics", "scatter")),
    "sparse/test_csr.py::test_from_coo_against_numpy",
    *(f"embedding/lookup/test_{name}.py" for name in ("lookup", "plain_ids")),
    "embedding/optimizers/test_optimizers.py",
    "embedding/table/test_large.py::test_stochastic_rounding_accumulates_small_updates",
]


def run_python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        cwd=ROOT / "tests" / "python",
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.mark.parametrize("instruction_set", OLDER)
def test_older_instruction_sets(instruction_set):
    options = ["-m", "pytest", "-x", "-q", "-p", "no:cacheprovider", *KERNEL_TESTS]
    result = run_python(*options, ATEN_CPU_CAPABILITY=instruction_set.lower())
    assert result.returncode == 0, result.stdout[-4000:]


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize(("shape", "density"), [((500, 400), 0.4), ((8000, 100), 0.14)])
def test_results_do_not_depend_on_the_number_of_threads(name, shape, density, threads):
    A, B = (random_matrix(shape, "cpu", density) for _ in range(2))
    results = []
    for count in (1, 3):
        threads(count)
        torch.manual_seed(1)
        fresh = (sl.CSR(M.crow, M.col, M.values, M.shape) for M in (A, B))
        problem = Problem(name, *fresh, dtype=torch.float32)
        results.append(problem.ours(*problem.inputs))
    assert torch.equal(*results)


@pytest.mark.parametrize("name", ["softmax", "matmul", "attention"])
@pytest.mark.parametrize(("shape", "density"), [((500, 400), 0.4), ((8000, 100), 0.14)])
def test_gradients_do_not_depend_on_the_number_of_threads(name, shape, density, threads):
    A = random_matrix(shape, "cpu", density)
    problem = Problem(name, A, A, dtype=torch.float32)
    gradients = []
    for count in (1, 3):
        threads(count)
        result = problem.ours(*problem.inputs)
        gradients.append(torch.autograd.grad(result, problem.inputs, result.detach()))
    assert all(map(torch.equal, *gradients))


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
def test_one_openmp_runtime_is_loaded():
    maps = run_python("-c", "import sparseloom; print(open('/proc/self/maps').read())").stdout
    assert len({line.split()[-1] for line in maps.splitlines() if "libgomp" in line}) == 1


def test_another_torch_is_refused_with_the_fix():
    result = run_python("-c", "import torch; torch.__version__ = '2.0.1'; import sparseloom")
    message = result.stderr.splitlines()[-1]
    assert message.startswith("ImportError: sparseloom was built for torch")
    assert "torch 2.0.1 is installed: run `pip install" in message


def test_a_torch_without_our_cuda_is_refused():
    if not json.loads(BUILT_FOR.read_text())["cuda"]:
        pytest.skip("this build has no CUDA")
    result = run_python("-c", "import torch; torch.version.cuda = None; import sparseloom")
    assert "but a torch without CUDA is installed" in result.stderr.splitlines()[-1]


def test_another_pyarrow_is_explained_and_stops_only_the_trainer(tmp_path):
    (tmp_path / "pyarrow").mkdir()
    for name in ("__init__.py", "libarrow.so.900"):
        (tmp_path / "pyarrow" / name).touch()
    sentence = "but pyarrow 9 is installed: run `pip install 'pyarrow=="
    path = f"[{str(tmp_path)!r}, *sys.path, {str(ROOT / 'torch_ext')!r}]"
    start = f"import sys; sys.path = {path}; "
    result = run_python(
        "-c", start + "import sparseloom as sl; print(sl.CSR.eye(3).nnz); sl.load('.')"
    )
    lines = result.stderr.splitlines()
    assert result.stdout == "3\n"
    assert sentence in lines[0]
    assert lines[-1].startswith("ImportError") and sentence in lines[-1]
    result = run_python("-c", start + "import sparseloom_launcher as it; it.main()")
    assert result.returncode == 1
    assert sentence in result.stderr and result.stderr.count("\n") == 1
