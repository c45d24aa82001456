"""DGL's fused kernels; see remote.py."""

from typing import Any

import dgl
import numpy as np
import torch
from torch import Tensor

from remote import serve
from steps import Step, as_arrays, as_tensor, training_step


def block_of(crow: np.ndarray, col: np.ndarray, shape: tuple[int, int]) -> Any:
    """A row is a destination. Edges are numbered as the entries are."""
    indices = as_tensor(crow), as_tensor(col), torch.empty(0, dtype=torch.int32)
    block = dgl.create_block(("csc", indices), num_src_nodes=shape[1], num_dst_nodes=shape[0])
    block.create_formats_()
    return block


def softmax(pattern: Any, upstream: np.ndarray, values: np.ndarray) -> Step:
    block = block_of(*pattern)
    return training_step(lambda v: dgl.ops.edge_softmax(block, v), upstream, values)


def matmul(pattern: Any, upstream: np.ndarray, values: np.ndarray, x: np.ndarray) -> Step:
    block = block_of(*pattern)
    return training_step(lambda v, x: dgl.ops.u_mul_e_sum(block, x, v), upstream, values, x)


def matmul_forward(pattern: Any, values: np.ndarray, x: np.ndarray) -> Step:
    block, weights, dense = block_of(*pattern), as_tensor(values), as_tensor(x)
    return lambda: [dgl.ops.u_mul_e_sum(block, dense, weights)]


def attention(pattern: Any, upstream: np.ndarray, inputs: np.ndarray) -> Step:
    block = block_of(*pattern)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = dgl.ops.u_dot_v(block, k, q) / q.shape[-1] ** 0.5
        return dgl.ops.u_mul_e_sum(block, v, dgl.ops.edge_softmax(block, scores))

    return training_step(attend, upstream, *inputs)


if __name__ == "__main__":
    serve(softmax, matmul, matmul_forward, attention, as_arrays=as_arrays)
