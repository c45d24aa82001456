"""The public ops against results computed with TensorFlow."""

import pytest
import torch

import sparseloom as sl
from support import reference_cases

ops = torch.ops.sparseloom
pytestmark = pytest.mark.parametrize("index", [torch.int32, torch.int64])


def numbers(values, device):
    return torch.tensor(values, dtype=torch.float64, device=device)


def tuples(sparse, device, index):
    return torch.tensor(sparse["indices"], dtype=index, device=device).view(
        -1, len(sparse["shape"])
    )


def matrix(sparse, device, index):
    values = numbers(sparse["values"], device)
    return sl.CSR.from_coo(tuples(sparse, device, index).T, values, sparse["shape"])


@pytest.mark.parametrize("case", reference_cases("softmax"))
def test_softmax(case, device, index):
    a = matrix(case["a"], device, index)
    values = a.values.requires_grad_()
    result = ops.sparse_matrix_softmax(a.crow, values)
    result.backward(numbers(case["upstream"], device))
    torch.testing.assert_close(result, numbers(case["expected"]["values"], device))
    torch.testing.assert_close(values.grad, numbers(case["grad_a"], device))


@pytest.mark.parametrize("case", reference_cases("mul"))
def test_mul(case, device, index):
    a = matrix(case["a"], device, index)
    result = ops.sparse_matrix_mul(a.crow, a.values, a.shape, numbers(case["b"], device))
    torch.testing.assert_close(result, numbers(case["expected"]["values"], device))


@pytest.mark.parametrize("case", reference_cases("add"))
def test_add(case, device, index):
    a, b, expected = (matrix(case[name], device, index) for name in ("a", "b", "expected"))
    factors = numbers([case["alpha"], case["beta"]], device)
    result = ops.sparse_matrix_add(
        a.crow, a.col, a.values, b.crow, b.col, b.values, a.shape, *factors
    )
    torch.testing.assert_close(result, (expected.crow, expected.col, expected.values))
    assert result[1].tolist() == [entry[-1] for entry in case["expected"]["indices"]]


@pytest.mark.parametrize("case", reference_cases("maximum"))
def test_maximum(case, device, index):
    a, b, expected = (
        (tuples(sparse, device, index), numbers(sparse["values"], device), sparse["shape"])
        for sparse in (case["a"], case["b"], case["expected"])
    )
    torch.testing.assert_close(ops.sparse_sparse_maximum(*a, *b), expected[:2])
