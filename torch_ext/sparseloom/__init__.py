"""Differentiable sparse ops and TPU-style embeddings for PyTorch."""

from sparseloom import _pytree, _shape_inference, nn, optim  # noqa: F401
from sparseloom._activations import take_gradients, tpu_embedding_activations
from sparseloom._bags import Bags
from sparseloom._commands import init, train
from sparseloom._csr import CSR, add, matmul, mul
from sparseloom._embedding import Embedding, QuantizedTable, Traffic, clip_grad_norm_
from sparseloom._functional import (
    aggregate,
    attention,
    edge_scores,
    log_softmax,
    maximum,
    message_scores,
    minimum,
    prune,
    sampled_matmul,
    scaled_dot_product_attention,
    segment_softmax,
    softmax,
    sum,
)
from sparseloom._pattern import Pattern
from sparseloom._run import Run, load
from sparseloom._runtime import check, empty_cache
from sparseloom._table_config import FeatureConfig, Initializer, TableConfig

__version__ = "0.2.0"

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
    "aggregate",
    "attention",
    "check",
    "clip_grad_norm_",
    "edge_scores",
    "empty_cache",
    "init",
    "load",
    "log_softmax",
    "matmul",
    "maximum",
    "message_scores",
    "minimum",
    "mul",
    "nn",
    "optim",
    "prune",
    "sampled_matmul",
    "scaled_dot_product_attention",
    "segment_softmax",
    "softmax",
    "sum",
    "take_gradients",
    "tpu_embedding_activations",
    "train",
]
