"""A table's tensors in a memory-mapped file, in the safetensors format."""

import fcntl
import json
import math
import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch.distributed import ProcessGroup

from sparseloom._table_config import TableConfig
from sparseloom._writer_lock import NOTE_BYTES, WriterLock
from sparseloom.optim import Optimizer

_METADATA = {"format": "sparseloom.table", "version": "1"}
_HEADER_BYTES = 4096 - 16  # The two counters come next, so that the rows start on a page.
_NOTE = _HEADER_BYTES - NOTE_BYTES  # where the writer's note starts, in the header's padding
_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
}


class Share(NamedTuple):
    """The rows of a table that one rank of a process group holds."""

    rank: int
    ranks: int
    first: int
    end: int

    @staticmethod
    def of(group: ProcessGroup, rows_by_rank: Sequence[Sequence[int]]) -> "Share":
        return Share(group.rank(), group.size(), *rows_by_rank[group.rank()])


class MappedTable:
    """Maps a table's file. A new one gets its name only at ``publish``, when it is initialised."""

    def __init__(self, table: TableConfig, optimizer: Optimizer, share: Share | None):
        self.path = _path_of(table, share)
        layout = _layout(table, optimizer, share)
        metadata = _METADATA
        if share is not None:
            rows = f"[{share.first}, {share.end}) of {table.vocabulary_size}"
            metadata = {**_METADATA, "ranks": str(share.ranks), "rows": rows}
        header, size = _header(layout, metadata)

        self._draft = self.path.with_name(f"{self.path.name}.sparseloom-draft")
        self.is_new = not self.path.exists() and self._start_draft(header, size)
        if not self.is_new:
            self._open(self.path)
            found = os.pread(self._file, _NOTE, 0), os.fstat(self._file).st_size
            if found != (header[:_NOTE], size):
                raise ValueError(
                    f"{self.path} is not the file of a table with this shape, dtype and "
                    f"optimizer{'' if share is None else ', on these ranks'}. "
                    "It was left as it is: choose another path, or delete it."
                )
        self._memory = mmap.mmap(self._file, size)
        self.lock = WriterLock(self.path, self._file, self._memory, _NOTE, table.accept_interrupted)
        self.lock.check_at_opening(is_reader=table.frozen)

        self.tensors = {}
        offset = _HEADER_BYTES
        for name, (shape, dtype) in layout.items():
            if 0 not in shape:
                count = math.prod(shape)
                flat = torch.frombuffer(self._memory, dtype=dtype, count=count, offset=offset)
                self.tensors[name] = flat.view(shape)
                offset += flat.nbytes

    def _open(self, path: Path, flags: int = 0) -> None:
        self._file = os.open(path, os.O_RDWR | flags, 0o666)
        weakref.finalize(self, os.close, self._file)

    def _start_draft(self, header: bytes, size: int) -> bool:
        """False if another process has made the file meanwhile."""
        self._open(self._draft, os.O_CREAT)
        fcntl.flock(self._file, fcntl.LOCK_EX)
        if os.fstat(self._file).st_nlink == 0:  # That process has failed to.
            return not self.path.exists() and self._start_draft(header, size)
        if self.path.exists():
            self._draft.unlink(missing_ok=True)
            fcntl.flock(self._file, fcntl.LOCK_UN)
            return False
        try:
            os.ftruncate(self._file, 0)
            os.pwrite(self._file, header, 0)
            # Without this, a full disk would kill the process in the middle of a step.
            os.posix_fallocate(self._file, 0, size)
        except OSError:
            self._draft.unlink()
            fcntl.flock(self._file, fcntl.LOCK_UN)
            raise
        return True

    def publish(self) -> None:
        if self.is_new:
            self._memory.flush()
            self._draft.rename(self.path)
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def discard(self) -> None:
        if self.is_new:
            self._draft.unlink(missing_ok=True)
            fcntl.flock(self._file, fcntl.LOCK_UN)


@contextmanager
def mapped_tables(
    wanted: Sequence[tuple[TableConfig, Optimizer, Share | None]],
) -> Iterator[dict[TableConfig, MappedTable]]:
    """The new files among these appear only if the block, which initialises them, succeeds."""
    if len({_path_of(table, share).resolve() for table, _, share in wanted}) < len(wanted):
        raise ValueError("Embedding: two tables cannot be mapped to the same path")
    files = {}
    with ExitStack() as drafts:
        for table, optimizer, share in wanted:
            files[table] = MappedTable(table, optimizer, share)
            drafts.callback(files[table].discard)
        yield files
        for file in files.values():
            file.publish()
        drafts.pop_all()


def _path_of(table: TableConfig, share: Share | None) -> Path:
    assert table.path is not None
    whole, first_share = Path(table.path), Path(f"{os.fspath(table.path)}.rank0")
    path = whole if share is None else Path(f"{whole}.rank{share.rank}")
    other = first_share if share is None else whole
    if other.exists() and not path.exists():
        raise ValueError(
            f"{other} holds this table {'with' if share is None else 'without'} a process "
            "group. Choose another path, and move the rows there through state_dict."
        )
    return path


_Layout = dict[str, tuple[list[int], torch.dtype]]


def _layout(table: TableConfig, optimizer: Optimizer, share: Share | None) -> _Layout:
    """The widest types come first, so that every tensor is aligned."""
    if table.dynamic or table.dtype not in _DTYPES or min(table.vocabulary_size, table.dim) < 1:
        raise ValueError("TableConfig: a mapped table needs a fixed, positive size and floats")
    shape = [
        int(table.vocabulary_size) if share is None else share.end - share.first,
        int(table.dim),
    ]
    math_dtype = torch.promote_types(table.dtype, torch.float32)
    slots = {
        name: (shape[:1] if is_rowwise else shape, math_dtype)
        for name, is_rowwise in optimizer._slot_is_rowwise.items()
    }
    layout: _Layout = {"weight": (shape, table.dtype), **slots}
    ordered = sorted(layout.items(), key=lambda item: -item[1][1].itemsize)
    counters: _Layout = {"seed": ([], torch.int64), "step": ([], torch.int64)}
    return counters | dict(ordered)


def _header(layout: _Layout, metadata: dict[str, str]) -> tuple[bytes, int]:
    """The header, and the size of the whole file."""
    entries: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, (shape, dtype) in layout.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": _DTYPES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(entries).encode().ljust(_HEADER_BYTES - 8)
    return len(text).to_bytes(8, "little") + text, _HEADER_BYTES + end
