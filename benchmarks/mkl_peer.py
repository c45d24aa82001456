"""The inspector-executor routines of MKL's sparse BLAS; see remote.py."""

import ctypes
import sys
from collections.abc import Callable
from ctypes import POINTER, byref, c_float, c_int, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from remote import serve

MKL = ctypes.CDLL(str(min(Path(sys.prefix, "lib").glob("libmkl_rt.so*"))))
NOT_TRANSPOSED, ROW_MAJOR, FROM_ZERO = 10, 101, 0
COUNT_ENTRIES, FILL_ENTRIES = 91, 92


class Description(ctypes.Structure):
    _fields_ = (("type", c_int), ("mode", c_int), ("diagonal", c_int))


GENERAL = Description(20, 40, 50)


def call(routine: str, *arguments: Any) -> None:
    given = (each.ctypes if isinstance(each, np.ndarray) else each for each in arguments)
    if status := getattr(MKL, f"mkl_sparse_{routine}")(*given):
        raise RuntimeError(f"mkl_sparse_{routine} gave the status {status}")


class Matrix:
    def __init__(self, pattern: Any = None, values: np.ndarray | None = None) -> None:
        """With no arguments, one that a routine is to make."""
        self.handle, self._arrays = c_void_p(), (pattern, values)
        if pattern is not None:
            crow, col, shape = pattern
            call("s_create_csr", byref(self.handle), FROM_ZERO, *shape, crow, crow[1:], col, values)

    def __del__(self) -> None:
        MKL.mkl_sparse_destroy(self.handle)

    def sorted_values(self) -> np.ndarray:
        base, rows, columns = c_int(), c_int(), c_int()
        starts, ends, col = (POINTER(c_int)() for _ in range(3))
        values = POINTER(c_float)()
        parts = base, rows, columns, starts, ends, col, values
        call("s_export_csr", self.handle, *map(byref, parts))
        crow = np.append(np.ctypeslib.as_array(starts, (rows.value,)), ends[rows.value - 1])
        arrays = (np.ctypeslib.as_array(each, (crow[-1],)) for each in (values, col))
        matrix = scipy.sparse.csr_array((*arrays, crow), shape=(rows.value, columns.value))
        return matrix.sorted_indices().data


def add(a: Any, b: Any) -> Callable[[], Matrix]:
    left, right = Matrix(*a), Matrix(*b)

    def step() -> Matrix:
        total = Matrix()
        call("s_add", NOT_TRANSPOSED, left.handle, c_float(1), right.handle, byref(total.handle))
        return total

    return step


def product(a: Any, b: Any) -> Callable[[], Matrix]:
    left, right = Matrix(*a), Matrix(*b)

    def step() -> Matrix:
        result = Matrix()
        call("spmm", NOT_TRANSPOSED, left.handle, right.handle, byref(result.handle))
        return result

    return step


def product_again(a: Any, b: Any) -> Callable[[], Matrix]:
    """The result's entries are counted and allocated once."""
    left, right, result = Matrix(*a), Matrix(*b), Matrix()

    def run(stage: int) -> Matrix:
        operands = NOT_TRANSPOSED, GENERAL, left.handle, NOT_TRANSPOSED, GENERAL, right.handle
        call("sp2m", *operands, stage, byref(result.handle))
        return result

    run(COUNT_ENTRIES)
    return lambda: run(FILL_ENTRIES)


def aligned_like(array: np.ndarray) -> np.ndarray:
    room = np.empty(array.size + 16, np.float32)
    return room[-room.ctypes.data % 64 // 4 :][: array.size].reshape(array.shape)


def matmul_forward(pattern: Any, values: np.ndarray, x: np.ndarray) -> Callable[[], np.ndarray]:
    """Optimised for many calls, and into a result that is reused."""
    matrix, width = Matrix(pattern, values), x.shape[1]
    dense, out = aligned_like(x), aligned_like(np.empty((pattern[2][0], width)))
    dense[:] = x
    call("set_mm_hint", matrix.handle, NOT_TRANSPOSED, GENERAL, ROW_MAJOR, width, 1000)
    call("optimize", matrix.handle)

    def step() -> np.ndarray:
        operands = matrix.handle, GENERAL, ROW_MAJOR, dense, width, width
        call("s_mm", NOT_TRANSPOSED, c_float(1), *operands, c_float(0), out, width)
        return out

    return step


def as_arrays(result: Matrix | np.ndarray) -> list[np.ndarray]:
    return [result.sorted_values() if isinstance(result, Matrix) else result]


if __name__ == "__main__":
    serve(add, product, product_again, matmul_forward, as_arrays=as_arrays)
