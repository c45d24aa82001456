"""The columns of the support table in docs/transforms.md, for every op."""

import io
import operator
import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import sparseloom as sl
from matrices import OPERATIONS, Problem, random_matrix

every_op = pytest.mark.parametrize("name", OPERATIONS)


@pytest.fixture
def problem(name, device):
    return Problem.small(name, device, (2, 4, 5), heads=(2,))


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def squared(function):
    return lambda *inputs: function(*inputs).square().sum()


@every_op
def test_torch_func(problem):
    every_input = tuple(range(len(problem.inputs)))
    stacked = [torch.stack([tensor, tensor.cos(), -tensor]) for tensor in problem.inputs]
    for transformed in (
        lambda f: torch.func.grad(squared(f), every_input)(*problem.inputs),
        lambda f: torch.func.jacrev(f, every_input)(*problem.inputs),
        lambda f: torch.func.jvp(f, problem.inputs, tuple(each[1] for each in stacked)),
        lambda f: torch.func.hessian(squared(f))(*problem.inputs),
        lambda f: torch.vmap(f)(*stacked),
        lambda f: torch.vmap(lambda last: f(*problem.inputs[:-1], last))(stacked[-1]),
        lambda f: torch.vmap(torch.func.grad(squared(f)))(*stacked),
    ):
        torch.testing.assert_close(transformed(problem.ours), transformed(problem.dense))


@every_op
def test_vmap_over_a_recorded_backward(problem):
    def gradients(function):
        result = function(*problem.inputs)
        upstream = torch.stack([result.detach().cos(), result.detach().sin()])
        return torch.vmap(lambda g: torch.autograd.grad(result, problem.inputs, g))(upstream)

    torch.testing.assert_close(gradients(problem.ours), gradients(problem.dense))


def assert_compiles_once(name, device, backend):
    compiled = torch.compile(OPERATIONS[name].ours, fullgraph=True, dynamic=True, backend=backend)
    for step, shape in enumerate([(9, 11), (13, 8)]):
        problem = Problem.small(name, device, shape, heads=(2,))
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            for _ in range(2):  # The second call would see a plan that the first had overwritten.
                problem.assert_matches_dense(lambda *x, p=problem: compiled(p.A, p.B, *x))


@every_op
def test_compile_with_dynamic_sizes(name, device):
    assert_compiles_once(name, device, "aot_eager")


@pytest.mark.slow
@every_op
def test_compile_with_inductor(name, device):
    assert_compiles_once(name, device, "inductor")


class Wrapper(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@every_op
def test_export(problem):
    arguments = (problem.A, problem.B, *problem.inputs)
    exported = torch.export.export(Wrapper(problem.operation.ours), arguments)
    torch.testing.assert_close(exported.module()(*arguments), problem.dense(*problem.inputs))


def test_an_exported_program_is_saved_and_takes_other_matrices(device):
    def layer(A, x):
        return sl.softmax(sl.maximum(A, A.transpose())) @ x

    def arguments(nodes):
        x = torch.randn(nodes, 3, dtype=torch.float64, device=device)
        return random_matrix((nodes, nodes), device), x

    dynamic = torch.export.Dim.AUTO
    sizes = ([[{0: dynamic}, {0: dynamic}, (dynamic, dynamic)], {0: dynamic}], {0: dynamic})
    exported = torch.export.export(Wrapper(layer), arguments(6), dynamic_shapes=(sizes,))
    file = io.BytesIO()
    torch.export.save(exported, file)
    other = arguments(9)
    torch.testing.assert_close(torch.export.load(file).module()(*other), layer(*other))


OPERATORS = {
    "A @ x": lambda A, B, t, x: A @ x,
    "x @ A": lambda A, B, t, x: x @ A,
    "A @ B.T": lambda A, B, t, x: A @ B.T,
    "A / t": lambda A, B, t, x: A / t / 2,
    "A ** 2": lambda A, B, t, x: A**2,
    "A * t": lambda A, B, t, x: A * t,
    "t * A": lambda A, B, t, x: t * A,
    "A *= t": lambda A, B, t, x: operator.imul(A if isinstance(A, sl.CSR) else A.clone(), t),
    "numbers": lambda A, B, t, x: 2 * A * 1.5,
    "matrices": lambda A, B, t, x: -A + A * B - B,
    "(A * t + A) @ x": lambda A, B, t, x: (A * t + A) @ x,
}


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("tracer", ["eager", "compile", "export", "strict export"])
def test_operators(name, tracer, device):
    def function(*arguments):
        result = OPERATORS[name](*arguments)
        return result.to_dense() if isinstance(result, sl.CSR) else result

    A, B = (random_matrix((4, 4), device) for _ in range(2))
    t, x = (torch.randn(4, n, dtype=torch.float64, device=device) for n in (1, 4))
    traced = function
    if tracer == "compile":
        traced = torch.compile(function, fullgraph=True, backend="aot_eager")
    elif tracer != "eager":
        strict = tracer == "strict export"
        traced = torch.export.export(Wrapper(function), (A, B, t, x), strict=strict).module()
    torch.testing.assert_close(traced(A, B, t, x), function(A.to_dense(), B.to_dense(), t, x))


@pytest.mark.parametrize("order", [1, -1])
def test_a_tensor_times_a_matrix_is_not_taken_for_the_reverse(order):
    """In a new process, since the first product that is compiled teaches Dynamo the order."""
    script = """
import pytest, sys, torch, sparseloom as sl
A, x = sl.CSR.from_dense(torch.randn(3, 3)), torch.randn(3, 3)
for eager in (x.mul_, x.div, x.pow):
    with pytest.raises(TypeError):
        eager(A)
for product in map(eval, sys.argv[1:]):
    found = torch.compile(product, fullgraph=True, backend="eager")(A)
    torch.testing.assert_close(found, product(A.to_dense()))
"""
    products = ["lambda A: x @ A", "lambda A: A @ x"]
    subprocess.run([sys.executable, "-c", script, *products[::order]], check=True)


@pytest.mark.parametrize("shape", [(4, 5), (2, 3, 4)])
def test_from_dense_compiles(shape, device):
    dense = random_matrix(shape, device).to_dense()
    compiled = torch.compile(sl.CSR.from_dense, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(dense).to_dense(), dense)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"),
        pytest.param(lambda f: torch.compile(f, fullgraph=True), marks=pytest.mark.slow),
        lambda f: lambda values: torch.vmap(f)(torch.stack([values.abs() + 1, values]))[1],
        lambda f: lambda values: torch.func.jvp(f, (values,), (values,))[0],
    ],
    ids=["compile", "inductor", "vmap", "jvp"],
)
def test_attention_refuses_a_mask_under_a_transform(transform, device):
    A, x = sl.CSR.eye(3, device=device), torch.randn(3, 2, device=device)
    function = transform(lambda values: sl.attention(x, x, x, A.with_values(values)))
    torch.testing.assert_close(function(torch.ones(3, device=device)), x)
    with pytest.raises(RuntimeError, match="stores entry 1 with a value that masks it"):
        function(torch.tensor([1.0, 0, 1], device=device))
        sl.check()


def test_matrices_are_built_and_returned_inside_a_compiled_graph(device):
    def build(edges, weights, crow, col, values):
        graph = sl.CSR.from_edge_index(edges, 5, weights)
        return sl.softmax(2 * graph - sl.CSR(crow, col, values, (5, 5)))

    other = random_matrix((5, 5), device)
    weights = torch.randn(12, dtype=torch.float64, device=device)
    arguments = (
        torch.randint(5, (2, 12), device=device),
        weights,
        other.crow,
        other.col,
        other.values,
    )
    compiled = torch.compile(build, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*arguments).to_dense(), build(*arguments).to_dense())


@every_op
def test_autocast_takes_mixed_precisions(name, device):
    problem = Problem.small(name, device, dtype=torch.float32)

    def after_a_bfloat16_layer(first, *rest):
        with torch.autocast(device.type, torch.bfloat16):
            return problem.ours(first.bfloat16(), *rest)

    problem.assert_matches_dense(after_a_bfloat16_layer, tolerance=0.05)


def test_autocast_lowers_products(device):
    A = random_matrix((4, 4), device, dtype=torch.float32)
    x = torch.randn(4, 2, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        results = [A @ x, sl.sampled_matmul(A, x, x), sl.attention(x, x, x, A), sl.softmax(A)]
    assert [result.dtype for result in results] == [torch.bfloat16] * 3 + [torch.float32]


@every_op
def test_a_pattern_from_inference_mode_serves_training(name, device):
    with torch.inference_mode():
        first = Problem.small(name, device)
        torch.testing.assert_close(first.ours(*first.inputs), first.dense(*first.inputs))
    Problem(name, first.A, first.B).assert_matches_dense()


@every_op
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(problem, reentrant):
    checkpoint(problem.ours, *problem.inputs, use_reentrant=reentrant).square().sum().backward()
    expected = torch.autograd.grad(squared(problem.dense)(*problem.inputs), problem.inputs)
    torch.testing.assert_close([tensor.grad for tensor in problem.inputs], list(expected))


@every_op
def test_deterministic_algorithms(problem):
    torch.use_deterministic_algorithms(True)
    try:
        problem.assert_matches_dense()
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", [n for n, op in OPERATIONS.items() if not op.takes_integers])
def test_integers_are_refused(name, device):
    problem = Problem.small(name, device, dtype=torch.int32)
    with pytest.raises((RuntimeError, TypeError), match="floating"):
        problem.ours(*problem.inputs)


@pytest.fixture(params=[torch.sparse_coo, torch.sparse_csr], ids=str)
def torch_sparse(request, device):
    return random_matrix((4, 5), device).to_torch(request.param)


def softmax_times(x, sparse):
    return (sl.matmul(sl.softmax(sparse), x) ** 2).sum()


def forward_mode(function, sparse):
    with torch.autograd.forward_ad.dual_level():
        return function(torch.autograd.forward_ad.make_dual(sparse, sparse))


@pytest.mark.parametrize(
    "transform",
    [
        forward_mode,
        lambda function, sparse: torch.func.grad(function)(sparse),
        lambda function, sparse: torch.compile(function, fullgraph=True, backend="eager")(sparse),
        lambda function, sparse: torch.export.export(Wrapper(function), (sparse,)),
    ],
    ids=["forward mode", "torch.func", "compile", "export"],
)
def test_transforms_refuse_torch_sparse_arguments(torch_sparse, transform):
    x = torch.ones(5, 2, dtype=torch.float64, device=torch_sparse.device)
    with pytest.raises(RuntimeError):
        transform(lambda sparse: softmax_times(x, sparse), torch_sparse)


def test_modes_take_torch_sparse_arguments(torch_sparse):
    x = torch.randn(5, 2, device=torch_sparse.device, requires_grad=True)
    sparse = torch_sparse.float()
    expected = softmax_times(x, sl.CSR.from_torch(sparse))
    with torch.inference_mode():
        torch.testing.assert_close(softmax_times(x, sparse), expected)
    with torch.autocast(x.device.type, torch.bfloat16):
        torch.testing.assert_close(softmax_times(x, sparse).float(), expected, atol=0.1, rtol=0.1)
    torch.use_deterministic_algorithms(True)
    try:
        found = torch.autograd.grad(checkpoint(softmax_times, x, sparse, use_reentrant=False), x)
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(found, torch.autograd.grad(expected, x))
