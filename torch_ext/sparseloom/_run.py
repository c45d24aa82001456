"""A trained run, served by the same C++ code as the executable."""

import ctypes
import json
import os
import weakref
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from sparseloom._c_data import Incoming, Outgoing
from sparseloom._frames import Path, as_batch, is_path, on_disk
from sparseloom._training import checked, library


class Run:
    """The best model of a run folder; see :func:`load`.

    ``data`` is a file, folder or glob, a pandas DataFrame, a pyarrow Table, a dict of columns or a
    list of dicts. A mistake in it raises ValueError. Results are on the CPU. ``encoding`` is
    that of a text file, if it is not that of the training files. Any number of threads may call a
    run at once.
    """

    def __init__(self, folder: Path, device: str | torch.device = "auto") -> None:
        self.folder = os.path.abspath(folder)
        self._handle = ctypes.c_void_p()
        # Building the model draws initial values, which must not move the caller's generator.
        with torch.random.fork_rng(devices=[]):
            checked(
                library().sparseloom_open(
                    os.fsencode(folder), str(device).encode(), ctypes.byref(self._handle)
                )
            )
        weakref.finalize(self, library().sparseloom_close, self._handle)

    def predict(
        self, data: Any, edges: Path = "", *, history: Any = None, encoding: str = ""
    ) -> torch.Tensor | list[str]:
        """A number or a probability for each row, or a list of class labels."""
        files = {"data": data, "edges": edges, "history": history}
        column = self._table("predict", files, encoding=encoding)["prediction"]
        return column.to_pylist() if column.type == "string" else _tensor(column)

    def evaluate(
        self, data: Any, edges: Path = "", *, split: str = "", encoding: str = ""
    ) -> dict[str, float | None]:
        """The metrics on labelled rows; if those have splits, on the test rows or on ``split``."""
        if split and not is_path(data):  # The run knows its training rows by their file.
            with on_disk({"data": data}) as (_, stored):
                return self.evaluate(stored["data"], edges, split=split)
        files = {"data": data, "edges": edges}
        return json.loads(self._serve("eval", files, split=split, encoding=encoding)[0])

    def recommend(
        self,
        data: Any,
        k: int = 10,
        *,
        history: Any = None,
        candidates: Any = None,
        include_seen: bool = False,
        encoding: str = "",
    ) -> dict[str, list[Any]]:
        """The best items for each row's user, as the columns row, rank, item and score.

        ``history`` has fresh rows of the log, and ``candidates`` the only items to list.
        """
        files = {"data": data, "history": history, "candidates": candidates}
        flags = {"include-seen": "true"} if include_seen else {}
        return self._table("recommend", files, k=_count(k), encoding=encoding, **flags).to_pydict()

    def similar(
        self, data: Any, k: int = 10, *, candidates: Any = None, encoding: str = ""
    ) -> dict[str, list[Any]]:
        """The nearest items to each row's item, in the same columns. A score is a cosine."""
        files = {"data": data, "candidates": candidates}
        return self._table("similar", files, k=_count(k), encoding=encoding).to_pydict()

    def embed(
        self, data: Any, edges: Path = "", *, of: str = "", history: Any = None, encoding: str = ""
    ) -> torch.Tensor:
        """A vector for each row's user, item or node. ``of`` chooses "user" or "item"."""
        files = {"data": data, "edges": edges, "history": history}
        return _vectors(self._table("embed", files, of=of, encoding=encoding))

    def table(self, name: str) -> tuple[list[str], torch.Tensor]:
        """A table's ids, and a copy of their vectors as ``[len(ids), dim]``."""
        table = self._table("export", {}, table=name)
        return table["id"].to_pylist(), _vectors(table)

    def _serve(self, command: str, data: dict[str, Any], **flags: str) -> tuple[str, Incoming]:
        """What the command would print, and its output."""
        batches = {}
        for name, given in data.items():
            if is_path(given):
                flags[name] = os.fsdecode(given)
            elif given is not None:
                batches[name] = Outgoing(as_batch(given))
        if "edges" in batches:
            raise ValueError("edges must be a file")
        words = [*batches, *(f"{name}={value}" for name, value in flags.items() if value)]
        text = os.fsencode("\0".join(words))
        output = Incoming()
        addresses = output.addresses + [a for batch in batches.values() for a in batch.addresses]
        rows = (ctypes.c_void_p * len(addresses))(*addresses)
        status = library().sparseloom_serve(self._handle, command.encode(), text, len(text), rows)
        return checked(status), output

    def _table(self, command: str, data: dict[str, Any], **flags: str) -> Any:
        """The output of a command, as an Arrow record batch."""
        import pyarrow as pa

        _, output = self._serve(command, data, **flags)
        return pa.record_batch(output)


def load(folder: Path, device: str | torch.device = "auto") -> Run:
    """Opens a folder that ``sparseloom train`` wrote.

    >>> sl.load("runs/model").predict({"user_id": [7], "movie_id": [42]})  # doctest: +SKIP
    """
    return Run(folder, device)


def _count(k: int) -> str:
    if not 0 < k < 2**31:
        raise ValueError(f"k must be a positive 32-bit integer, but is {k}")
    return str(k)


def _vectors(table: Any) -> torch.Tensor:
    vectors = _tensor(table["vector"].flatten())
    return vectors.view(table.num_rows, -1 if table.num_rows else 0)


def _tensor(array: Any) -> torch.Tensor:
    """The array was made for this call alone, so its memory need not be copied."""
    return from_dlpack(array) if len(array) else torch.empty(0)
