"""Differentiable sparse ops and TPU-style embeddings for PyTorch."""

from sparseloom import _library  # noqa: F401

__version__ = "0.1.0"
