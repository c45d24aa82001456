"""Differentiable sparse ops and TPU-style embeddings for PyTorch."""

from sparseloom import _pytree, _shape_inference  # noqa: F401
from sparseloom._check import check
from sparseloom._csr import CSR
from sparseloom._functional import (
    add,
    attention,
    edge_scores,
    log_softmax,
    matmul,
    maximum,
    minimum,
    mul,
    sampled_matmul,
    segment_softmax,
    softmax,
    sum,
)
from sparseloom._pattern import Pattern

__version__ = "0.1.0"

__all__ = [
    "CSR",
    "Pattern",
    "add",
    "attention",
    "check",
    "edge_scores",
    "log_softmax",
    "matmul",
    "maximum",
    "minimum",
    "mul",
    "sampled_matmul",
    "segment_softmax",
    "softmax",
    "sum",
]
