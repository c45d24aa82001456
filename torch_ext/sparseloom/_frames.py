"""DataFrames, dicts and Arrow tables, in the one form that the trainer takes."""

import math
import os
from typing import Any

import torch

Path = str | os.PathLike[str]


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def as_batch(data: Any) -> Any:
    """Rows in memory as one Arrow record batch."""
    import pyarrow as pa

    if isinstance(data, list):
        keys = dict.fromkeys(key for row in data for key in row)
        data = {key: [row.get(key) for row in data] for key in keys}
    elif hasattr(data, "reset_index"):  # A DataFrame, whose named index counts as columns.
        levels = [name for name in data.index.names if name is not None and name not in data]
        if data.columns.has_duplicates:
            name = data.columns[data.columns.duplicated()][0]
            raise ValueError(f"data has several columns called {name!r}; rename one")
        data = dict(data.reset_index(levels).items())
    if isinstance(data, dict):
        names, columns = list(map(str, data)), list(map(_as_column, data.values()))
    else:
        table = pa.table(data)
        names, columns = table.column_names, list(map(_as_column, table.columns))
    return pa.RecordBatch.from_arrays(columns, names)


def _as_column(values: Any) -> Any:
    import pyarrow as pa

    if isinstance(values, torch.Tensor) or getattr(values, "ndim", 1) > 1:
        values = values.tolist()
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        try:
            values = pa.array(values, from_pandas=True)
        except (OverflowError, pa.ArrowException):  # Long ids, or mixed types, which text can hold.
            values = pa.array([_as_text(value) for value in values])
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def _as_text(value: Any) -> Any:
    if hasattr(value, "tolist"):  # An array, a tensor, or one of their scalars.
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_as_text(each) for each in value]
    return None if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)
