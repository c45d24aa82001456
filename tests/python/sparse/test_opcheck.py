"""torch.library.opcheck on the public ops, and on every op that the sl.* functions reach."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import sparseloom as sl
from matrices import ATOMIC_NOISE, OPERATIONS, Problem, random_matrix

ops = torch.ops.sparseloom


class RecordCalls(TorchDispatchMode):
    """Keeps the first call of each of our ops that has a kernel."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "sparseloom":
            self.calls.setdefault(op, args)
        return op(*args, **(kwargs or {}))


def opcheck(op, arguments, gradients=True, **options):
    def leaf(tensor):
        return tensor.detach().clone().requires_grad_(gradients and tensor.is_floating_point())

    torch.library.opcheck(op, tree_map_only(torch.Tensor, leaf, arguments), **options)


def opcheck_with_indices_first(op, arguments):
    """opcheck's compiled backward adds all results into the first, which fails if that is an
    integer. So these ops' compiled gradients are compared here."""
    opcheck(op, arguments, gradients=False)
    opcheck(
        op, arguments, test_utils=("test_schema", "test_autograd_registration", "test_faketensor")
    )
    values = [x.requires_grad_() for x in arguments if torch.is_tensor(x) and x.is_floating_point()]
    compiled = torch.compile(lambda *given: op(*given), fullgraph=True, backend="aot_eager")
    gradients = [
        torch.autograd.grad(f(*arguments)[-1].square().sum(), values) for f in (compiled, op)
    ]
    torch.testing.assert_close(*gradients)


def test_public_ops(device):
    A, B = (random_matrix((2, 3, 4), device, heads=(2,)) for _ in range(2))
    factors = torch.randn(2, 1, 1, dtype=torch.float64, device=device)
    rows, columns = A.indices()[1:]
    csr = (A.crow, A.col, A.values, B.crow, B.col, B.values, A.shape)
    coo = (A.indices().T, A.values, A.shape, B.indices().T, B.values, B.shape)
    opcheck(ops.sparse_matrix_softmax.default, (A.crow, A.values))
    opcheck(ops.sparse_matrix_log_softmax.default, (A.crow, A.values))
    opcheck(ops.sparse_matrix_mul.default, (A.crow, A.values, A.shape, factors))
    opcheck_with_indices_first(
        ops.sparse_matrix_add.default, (*csr, *map(torch.clone, factors.flatten()))
    )
    opcheck_with_indices_first(ops.sparse_sparse_maximum.default, coo)
    opcheck(ops.segment_softmax.default, (A.values, columns + rows))


def test_public_ops_pass_gradcheck(device):
    A, B = (random_matrix((2, 3, 4), device, heads=(2,)) for _ in range(2))
    factors = torch.randn(2, 1, 1, dtype=torch.float64, device=device)

    def mul(a, factor):
        return ops.sparse_matrix_mul(A.crow, a, A.shape, factor)

    def add(a, b, alpha, beta):
        return ops.sparse_matrix_add(A.crow, A.col, a, B.crow, B.col, b, A.shape, alpha, beta)[-1]

    def maximum(a, b):
        return ops.sparse_sparse_maximum(A.indices().T, a, A.shape, B.indices().T, b, B.shape)[-1]

    for function, *inputs in (
        (lambda a: ops.sparse_matrix_softmax(A.crow, a), A.values),
        (mul, A.values, factors),
        (add, A.values, B.values, *factors.flatten()),
        (maximum, A.values, B.values),
    ):
        leaves = [tensor.detach().clone().requires_grad_() for tensor in inputs]
        assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(
            function, leaves, fast_mode=True, nondet_tol=ATOMIC_NOISE
        )


def test_internal_ops(device):
    with RecordCalls() as recorder:
        for name in OPERATIONS:
            problem = Problem.small(name, device, (2, 3, 4), heads=(2,))
            problem.ours(*problem.inputs).sum().backward()
        sl.CSR.from_coo(problem.A.indices(), problem.A.values, problem.A.shape)
    assert len(recorder.calls) >= 20
    for op, arguments in recorder.calls.items():
        if op.name().startswith("sparseloom::_"):
            opcheck(op, arguments, gradients=not op.name().endswith("_backward"))
