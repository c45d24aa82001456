"""DataFrames, dicts and Arrow tables, in the one form that the trainer takes."""

import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch

Path = str | os.PathLike[str]
_FEW_ROWS = 16


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def as_batch(data: Any) -> Any:
    """Rows in memory as one Arrow array of structs, or as a record batch, which exports as one."""
    import pyarrow as pa

    if isinstance(data, dict) and (rows := _as_few_rows(data)):
        data = rows
    if isinstance(data, list):
        if not all(isinstance(row, dict) for row in data):
            raise ValueError("a list of rows must hold dicts, such as [{'item': 7}]")
        if 0 < len(data) <= _FEW_ROWS:
            # One conversion in place of one for each column, which is most of a small call.
            with suppress(OverflowError, TypeError, pa.ArrowException):
                return pa.array(data, from_pandas=True)
        keys = dict.fromkeys(key for row in data for key in row)
        data = {key: [row.get(key) for row in data] for key in keys}
    elif hasattr(data, "reset_index"):
        data = _columns_of(data.to_frame() if data.ndim == 1 else data)
    elif not isinstance(data, dict):
        try:
            table = pa.table(data)
        except TypeError:
            raise ValueError(f"rows cannot be given as {type(data).__name__}") from None
        return pa.RecordBatch.from_arrays(list(map(_as_column, table.columns)), table.column_names)
    return pa.RecordBatch.from_arrays(list(map(_as_column, data.values())), list(map(str, data)))


@contextmanager
def on_disk(given: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, str]]]:
    """A temporary folder, and a file for each of the given rows that are not None."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with tempfile.TemporaryDirectory(prefix="sparseloom-") as folder:
        files = {}
        for name, rows in given.items():
            if is_path(rows):
                files[name] = os.fsdecode(rows)
            elif rows is not None:
                files[name] = os.path.join(folder, name)
                pq.write_table(pa.table(pa.record_batch(as_batch(rows))), files[name])
        yield folder, files


def _as_few_rows(columns: dict[Any, Any]) -> list[dict[Any, Any]]:
    """None of them, unless the dict is one row or has short lists of one length."""
    values = columns.values()
    if set(map(type, values)) == {list}:
        lengths = set(map(len, values))
        if len(lengths) == 1 and max(lengths) <= _FEW_ROWS:
            return [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)]
    elif any(isinstance(each, str | bytes) or not isinstance(each, Iterable) for each in values):
        return [columns]
    return []


def _columns_of(frame: Any) -> dict[Any, Any]:
    """A DataFrame's named index counts as columns."""
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    if frame.columns.has_duplicates:
        name = frame.columns[frame.columns.duplicated()][0]
        raise ValueError(f"data has several columns called {name!r}; rename one")
    return dict((frame.reset_index(levels) if levels else frame).items())


def _as_column(values: Any) -> Any:
    import pyarrow as pa

    if isinstance(values, torch.Tensor) or getattr(values, "ndim", 1) > 1:
        values = values.tolist()
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        try:
            values = pa.array(values, from_pandas=True)
        except (OverflowError, pa.ArrowException):  # Long ids, or mixed types, which text can hold.
            texts = [_as_text(value) for value in values]
            if len({type(text) for text in texts if text is not None}) > 1:
                raise ValueError(
                    "a column has lists in some rows, and single values in others"
                ) from None
            values = pa.array(texts)
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def _as_text(value: Any) -> Any:
    if hasattr(value, "tolist"):  # An array, a tensor, or one of their scalars.
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_as_text(each) for each in value]
    return None if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)
