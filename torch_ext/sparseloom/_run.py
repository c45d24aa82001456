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
        self, data: Any, edges: Path = "", *, history: Any = "", encoding: str = ""
    ) -> torch.Tensor | list[str]:
        """A number or a probability for each row, or a list of class labels."""
        files = {"data": data, "edges": edges, "history": history}
        column = self._table("predict", files, encoding=encoding)["prediction"]
        return column.to_pylist() if column.type == "string" else _tensor(column.combine_chunks())

    def evaluate(
        self, data: Any, edges: Path = "", *, split: str = "", encoding: str = ""
    ) -> dict[str, float | None]:
        """The metrics on labelled rows; if those have splits, on the test rows or on ``split``."""
        with _on_disk({"data": data, "edges": edges}) as files:
            return json.loads(self._serve("eval", **files, split=split, encoding=encoding))

    def recommend(
        self,
        data: Any,
        k: int = 10,
        *,
        history: Any = "",
        candidates: Any = "",
        include_seen: bool = False,
        encoding: str = "",
    ) -> dict[str, list[Any]]:
        """The best items for each row's user, as the columns row, rank, item and score.

        ``history`` has fresh rows of the log, and ``candidates`` a column of the only items to list.
        """
        files = {"data": data, "history": history, "candidates": candidates}
        flags = {"include-seen": ""} if include_seen else {}
        return self._table("recommend", files, k=_count(k), encoding=encoding, **flags).to_pydict()

    def similar(
        self, data: Any, k: int = 10, *, candidates: Any = "", encoding: str = ""
    ) -> dict[str, list[Any]]:
        """The nearest items to each row's item, in the same columns. A score is a cosine."""
        files = {"data": data, "candidates": candidates}
        return self._table("similar", files, k=_count(k), encoding=encoding).to_pydict()

    def embed(
        self, data: Any, edges: Path = "", *, of: str = "", history: Any = "", encoding: str = ""
    ) -> torch.Tensor:
        """A vector for each row's user, item or node. ``of`` chooses "user" or "item"."""
        files = {"data": data, "edges": edges, "history": history}
        return _vectors(self._table("embed", files, of=of, encoding=encoding))

    def table(self, name: str) -> tuple[list[str], torch.Tensor]:
        """A table's ids, and a copy of their vectors as ``[len(ids), dim]``."""
        table = self._table("export", {}, table=name)
        return table["id"].to_pylist(), _vectors(table)

    def _serve(self, command: str, **flags: Path) -> str:
        words = [command, *(f"{name}={os.fsdecode(value)}" for name, value in flags.items())]
        argv = (ctypes.c_char_p * len(words))(*map(os.fsencode, words))
        with self._lock:
            return checked(library().sparseloom_serve(self._handle, len(words), argv))

    def _table(self, command: str, data: dict[str, Any], **flags: str) -> Any:
        """The output of a command, as an Arrow table."""
        import pyarrow.parquet as pq

        with _on_disk(data) as files:
            self._serve(command, **files, **flags)
            with pq.ParquetFile(files["output"]) as parquet:
                return parquet.read()


def load(folder: Path, device: str | torch.device = "auto") -> Run:
    """Opens a folder that ``sparseloom train`` wrote.

    >>> sl.load("runs/model").predict({"user_id": [7], "movie_id": [42]})  # doctest: +SKIP
    """
    return Run(folder, device)


def _count(k: int) -> str:
    if not 0 < k < 2**31:
        raise ValueError(f"k must be a positive 32-bit integer, but is {k}")
    return str(k)


@contextmanager
def _on_disk(data: dict[str, Any]) -> Iterator[dict[str, Path]]:
    """For one call, the name of a file that holds each of ``data``, and of one for the output."""
    import pyarrow.parquet as pq

    with tempfile.TemporaryDirectory(prefix="sparseloom-") as folder:
        files: dict[str, Path] = {"output": os.path.join(folder, "output.parquet"), **data}
        for name, rows in data.items():
            if not isinstance(rows, str | os.PathLike):
                files[name] = os.path.join(folder, f"{name}.parquet")
                pq.write_table(_as_table(rows), files[name])
        yield files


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


def _vectors(table: Any) -> torch.Tensor:
    vectors = _tensor(table["vector"].combine_chunks().flatten())
    return vectors.view(table.num_rows, -1 if table.num_rows else 0)


def _tensor(array: Any) -> torch.Tensor:
    return from_dlpack(array).clone() if len(array) else torch.empty(0)
