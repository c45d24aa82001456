"""A table's tensors in a memory-mapped file, in the safetensors format.

A module locks the file when it first writes to it, and holds the lock for as long as it lives. The
last byte of the header, which is white space to any other reader, says how far it has got.
"""

import fcntl
import gc
import json
import math
import mmap
import os
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch.distributed import ProcessGroup

from sparseloom._table_config import TableConfig
from sparseloom.optim import Optimizer

_METADATA = {"format": "sparseloom.table", "version": "1"}
_HEADER_BYTES = 4096 - 16  # The two counters come next, so that the rows start on a page.
_MARK = _HEADER_BYTES - 1
_ON_DISK, _BETWEEN_STEPS, _IN_A_STEP = b" \n\t"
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


_writers: "weakref.WeakSet[MappedTable]" = weakref.WeakSet()


class MappedTable:
    """Maps a table's file. A new one gets its name only at ``publish``, when it is initialised."""

    def __init__(self, table: TableConfig, optimizer: Optimizer, share: Share | None):
        self.path = _path_of(table, share)
        self._accepts_interrupted = table.accept_interrupted
        self._writer: int | None = None  # the process that holds the lock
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
            found = os.pread(self._file, _MARK, 0), os.fstat(self._file).st_size
            if found != (header[:_MARK], size):
                raise ValueError(
                    f"{self.path} is not the file of a table with this shape, dtype and "
                    f"optimizer{'' if share is None else ', on these ranks'}. "
                    "It was left as it is: choose another path, or delete it."
                )
        self._memory = mmap.mmap(self._file, size)
        self._check_last_writer(is_reader=table.frozen)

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

    def _lock(self, kind: int) -> bool:
        try:
            fcntl.flock(self._file, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _start_draft(self, header: bytes, size: int) -> bool:
        """False if another process has made the file meanwhile."""
        self._open(self._draft, os.O_CREAT)
        if not self._lock(fcntl.LOCK_EX):
            raise self._second_writer()
        if self.path.exists():
            self._lock(fcntl.LOCK_UN)
            self._draft.unlink(missing_ok=True)
            return False
        try:
            os.ftruncate(self._file, 0)
            os.pwrite(self._file, header, 0)
            # Without this, a full disk would kill the process in the middle of a step.
            os.posix_fallocate(self._file, 0, size)
        except OSError:
            self._draft.unlink()
            raise
        return True

    def publish(self) -> None:
        if self.is_new:
            self._memory.flush()
            self._draft.rename(self.path)
            self._lock(fcntl.LOCK_UN)

    def discard(self) -> None:
        if self.is_new:
            self._draft.unlink(missing_ok=True)

    def _check_last_writer(self, is_reader: bool) -> None:
        if self._memory[_MARK] == _ON_DISK:
            return
        if self._lock(fcntl.LOCK_SH):
            try:
                self._take_over()
            finally:
                self._lock(fcntl.LOCK_UN)
        # A module of this process may be about to make way for this one, as in a notebook.
        elif not is_reader and not any(map(self._shares_file_with, _writers)):
            raise self._second_writer()

    def _shares_file_with(self, other: "MappedTable") -> bool:
        return other.is_claimed and os.path.sameopenfile(self._file, other._file)

    def _take_over(self) -> None:
        """From a writer that is gone. What it wrote outlives its process, but not its machine."""
        mark = self._memory[_MARK]
        if mark == _ON_DISK:
            return
        boot = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        is_whole = mark == _BETWEEN_STEPS and os.fstat(self._file).st_mtime > boot
        if not is_whole and not self._accepts_interrupted:
            raise RuntimeError(
                f"{self.path} may hold part of a step, since its last writer was cut short. To go "
                "on with its rows as they are, or to load a checkpoint over them, give its "
                "TableConfig accept_interrupted=True. To start again, delete it."
            )
        _finish(self._memory)

    def _second_writer(self) -> RuntimeError:
        return RuntimeError(
            f"{self.path} is being written by another module or process, and a table can have "
            "only one writer. Choose another path, let go of the other module, or open the table "
            "with frozen=True to read it."
        )

    @property
    def is_claimed(self) -> bool:
        return self._writer == os.getpid()

    def claim(self) -> None:
        if self.is_claimed:
            return
        if self._writer is not None:  # A forked child has its parent's lock.
            raise self._second_writer()
        if not self._lock(fcntl.LOCK_EX):
            gc.collect()  # The holder may be a module that is already out of use.
            if not self._lock(fcntl.LOCK_EX):
                raise self._second_writer()
        try:
            self._take_over()
        except RuntimeError:
            self._lock(fcntl.LOCK_UN)
            raise
        os.pwrite(self._file, bytes([_BETWEEN_STEPS]), _MARK)
        self._memory.flush(0, _HEADER_BYTES)
        self._writer = os.getpid()
        _writers.add(self)
        weakref.finalize(self, _release, os.dup(self._file), self._memory, self._writer)

    def mark(self, state: int) -> None:
        self._memory[_MARK] = state


@contextmanager
def writing(files: Sequence[MappedTable]) -> Iterator[None]:
    for file in files:
        file.claim()
    try:
        for file in files:
            file.mark(_IN_A_STEP)
        yield
    finally:  # The engine refuses a change before it starts on it.
        for file in files:
            file.mark(_BETWEEN_STEPS)


def _finish(memory: mmap.mmap) -> None:
    memory.flush()
    memory[_MARK] = _ON_DISK


def _release(file: int, memory: mmap.mmap, writer: int) -> None:
    if writer == os.getpid() and memory[_MARK] == _BETWEEN_STEPS:
        _finish(memory)
        fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough while a tensor maps the file.
    os.close(file)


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
