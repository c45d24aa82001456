"""Differentiable sparse ops and TPU-style embeddings for PyTorch."""

from sparseloom import _pytree, _shape_inference, optim  # noqa: F401
from sparseloom._activations import take_gradients, tpu_embedding_activations
from sparseloom._bags import Bags
from sparseloom._csr import CSR, add, matmul, mul
from sparseloom._embedding import Embedding, QuantizedTable, Traffic, clip_grad_norm_
from sparseloom._functional import (
    attention,
    edge_scores,
    log_softmax,
    maximum,
    minimum,
    sampled_matmul,
    segment_softmax,
    softmax,
    sum,
)
from sparseloom._pattern import Pattern
from sparseloom._run import Run, load
from sparseloom._runtime import check, empty_cache
from sparseloom._table_config import FeatureConfig, Initializer, TableConfig

__version__ = "0.1.0"

__all__ = [
    "CSR",
    "Bags",
    "Embedding",
    "FeatureConfig",
    "Initializer",
    "Pattern",
    "QuantizedTable",
    "Run",
    "TableConfig",
    "Traffic",
    "add",
    "attention",
    "check",
    "clip_grad_norm_",
    "edge_scores",
    "empty_cache",
    "load",
    "log_softmax",
    "matmul",
    "maximum",
    "minimum",
    "mul",
    "optim",
    "sampled_matmul",
    "segment_softmax",
    "softmax",
    "sum",
    "take_gradients",
    "tpu_embedding_activations",
]
