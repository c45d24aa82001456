"""A trained run, served by the same C++ code as the executable."""

import ctypes
import json
import math
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from sparseloom._training import checked, library

Path = str | os.PathLike[str]


class Run:
    """The best model of a run folder; see :func:`load`.

    ``data`` is a file, folder or glob, a pandas DataFrame, a pyarrow Table, a dict of columns or a
    list of dicts. A mistake in it raises ValueError. Results are on the CPU. ``encoding`` is
    that of a text file, if it is not that of the training files.
    """

    def __init__(self, folder: Path, device: str | torch.device = "auto") -> None:
        self._handle = ctypes.c_void_p()
        self._lock = threading.Lock()
        # Building the model draws initial values, which must not move the caller's generator.
        with torch.random.fork_rng(devices=[]):
            checked(
                library().sparseloom_open(
                    os.fsencode(folder), str(device).encode(), ctypes.byref(self._handle)
                )
            )
        weakref.finalize(self, library().sparseloom_close, self._handle)

    def predict(
        self, data: Any, edges: Path = "", *, encoding: str = ""
    ) -> torch.Tensor | list[str]:
        """A number or a probability for each row, or a list of class labels."""
        with self._files(data) as (source, output):
            checked(
                library().sparseloom_predict(
                    self._handle, source, encoding.encode(), os.fsencode(edges), output
                )
            )
            column = _read(output)["prediction"]
        return column.to_pylist() if column.type == "string" else _tensor(column.combine_chunks())

    def evaluate(
        self, data: Any, edges: Path = "", *, split: str = "", encoding: str = ""
    ) -> dict[str, float | None]:
        """The metrics on labelled rows; if those have splits, on the test rows or on ``split``."""
        with self._files(data) as (source, _):
            status = library().sparseloom_evaluate(
                self._handle, source, encoding.encode(), os.fsencode(edges), split.encode()
            )
            return json.loads(checked(status))

    def recommend(self, data: Any, k: int = 10, *, encoding: str = "") -> dict[str, list[Any]]:
        """A two-tower model's best items for each row, as the columns row, rank, item and score."""
        if not 0 < k < 2**31:
            raise ValueError(f"k must be a positive 32-bit integer, but is {k}")
        with self._files(data) as (source, output):
            checked(
                library().sparseloom_recommend(self._handle, source, encoding.encode(), k, output)
            )
            return _read(output).to_pydict()

    def table(self, name: str) -> tuple[list[str], torch.Tensor]:
        """A table's ids, and a copy of their vectors as ``[len(ids), dim]``."""
        with self._files("") as (_, output):
            checked(library().sparseloom_export(self._handle, name.encode(), output))
            table = _read(output)
        vectors = _tensor(table["vector"].combine_chunks().flatten())
        return table["id"].to_pylist(), vectors.view(table.num_rows, -1)

    @contextmanager
    def _files(self, data: Any) -> Iterator[tuple[bytes, bytes]]:
        """The names of a file that holds ``data`` and of one for a result, for one call."""
        with self._lock, tempfile.TemporaryDirectory(prefix="sparseloom-") as folder:
            if not isinstance(data, str | os.PathLike):
                import pyarrow.parquet as pq

                table, data = _as_table(data), os.path.join(folder, "data.parquet")
                pq.write_table(table, data)
            yield os.fsencode(data), os.fsencode(os.path.join(folder, "result.parquet"))


def load(folder: Path, device: str | torch.device = "auto") -> Run:
    """Opens a folder that ``sparseloom train`` wrote.

    >>> sl.load("runs/model").predict({"user_id": [7], "movie_id": [42]})  # doctest: +SKIP
    """
    return Run(folder, device)


def _as_table(data: Any) -> Any:
    import pyarrow as pa

    if isinstance(data, list):
        names = dict.fromkeys(name for row in data for name in row)
        data = {name: [row.get(name) for row in data] for name in names}
    elif hasattr(data, "reset_index"):  # A DataFrame, whose named index counts as columns.
        levels = [name for name in data.index.names if name is not None and name not in data]
        if data.columns.has_duplicates:
            name = data.columns[data.columns.duplicated()][0]
            raise ValueError(f"data has several columns called {name!r}; rename one")
        data = dict(data.reset_index(levels).items())
    if isinstance(data, dict):
        data = {str(name): _as_column(values) for name, values in data.items()}
    return pa.table(data)


def _as_column(values: Any) -> Any:
    import pyarrow as pa

    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, torch.Tensor) or getattr(values, "ndim", 1) > 1:
        values = values.tolist()
    try:
        return pa.array(values, from_pandas=True)
    except (OverflowError, pa.ArrowException):  # Long ids, or mixed types, which text can hold.
        return [_as_text(value) for value in values]


def _as_text(value: Any) -> Any:
    if hasattr(value, "tolist"):  # An array, a tensor, or one of their scalars.
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_as_text(each) for each in value]
    return None if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)


def _read(file: bytes) -> Any:
    import pyarrow.parquet as pq

    with pq.ParquetFile(os.fsdecode(file)) as parquet:
        return parquet.read()


def _tensor(array: Any) -> torch.Tensor:
    return from_dlpack(array).clone() if len(array) else torch.empty(0)
