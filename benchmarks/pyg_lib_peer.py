"""The fused softmax of pyg-lib; see remote.py."""

from typing import Any

import numpy as np
import pyg_lib

from remote import serve
from steps import Step, as_arrays, as_tensor, training_step


def softmax(pattern: Any, upstream: np.ndarray, values: np.ndarray) -> Step:
    ptr = as_tensor(pattern[0]).long()
    return training_step(lambda v: pyg_lib.ops.softmax_csr(v, ptr), upstream, values)


if __name__ == "__main__":
    serve(softmax, as_arrays=as_arrays)
