"""The sparse matrices that benchmarks run on."""

from pathlib import Path
from typing import TypeAlias

import numpy as np
import scipy.io
import scipy.sparse

Matrix: TypeAlias = scipy.sparse.csr_array

REAL_MATRICES = Path(__file__).resolve().parents[2] / "shared" / "data" / "matrices"


def _with_random_values(pattern: scipy.sparse.sparray, rng: np.random.Generator) -> Matrix:
    matrix = Matrix(pattern)
    matrix.sum_duplicates()
    values = rng.standard_normal(matrix.nnz, dtype=np.float32)
    indices = (matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32))
    return Matrix((values, *indices), shape=matrix.shape)


def _from_entries(
    rows: np.ndarray, columns: np.ndarray, size: int, rng: np.random.Generator
) -> Matrix:
    entries = scipy.sparse.coo_array((np.ones(len(rows)), (rows, columns)), shape=(size, size))
    return _with_random_values(entries, rng)


def graph(seed: int = 0, nodes: int = 170_000) -> Matrix:
    """Heavy-tailed row lengths, 14 on average, and uniformly random columns."""
    rng = np.random.default_rng(seed)
    lengths = np.minimum((rng.pareto(1.7, nodes) * 9.8).astype(np.int64) + 1, 13_000)
    rows = np.repeat(np.arange(nodes), lengths)
    return _from_entries(rows, rng.integers(nodes, size=len(rows)), nodes, rng)


def attention(seed: int = 0, tokens: int = 4096, density: float = 0.1) -> Matrix:
    rng = np.random.default_rng(seed)
    return _with_random_values(Matrix(rng.random((tokens, tokens)) < density), rng)


def window(tokens: int, width: int, random_others: int = 0) -> Matrix:
    """Each token sees itself and those just before it, and some others anywhere."""
    rng = np.random.default_rng(0)
    token = np.arange(tokens)[:, None]
    near = np.maximum(token - np.arange(width), 0)
    columns = np.hstack([near, rng.integers(tokens, size=(tokens, random_others))])
    return _from_entries(np.repeat(token, columns.shape[1]), columns.ravel(), tokens, rng)


def real_matrices() -> dict[str, Matrix]:
    """The Matrix Market files beside the checkout, if there are any."""
    rng = np.random.default_rng(0)
    files = sorted(REAL_MATRICES.glob("*.mtx"))
    return {file.stem: _with_random_values(scipy.io.mmread(file), rng) for file in files}
