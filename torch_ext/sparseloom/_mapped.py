"""A table's tensors in a memory-mapped file, in the safetensors format."""

import fcntl
import functools
import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from sparseloom._library import ops
from sparseloom._table_config import TableConfig
from sparseloom._writer_lock import NOTE_BYTES, WriterLock
from sparseloom.optim import Optimizer

_METADATA = {"format": "sparseloom.table", "version": "1"}
_LENGTH_BYTES = 8
_HEADER_BYTES = 4096 - 16  # The two counters come next, so that the rows start on a page.
_NOTE = _HEADER_BYTES - NOTE_BYTES  # where the writer's note starts, in the header's padding
_FLOATS = torch.float64, torch.float32, torch.float16, torch.bfloat16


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
        text, starts = ops._safetensors_header(layout, metadata, _HEADER_BYTES - _LENGTH_BYTES)
        header = len(text).to_bytes(_LENGTH_BYTES, "little") + text.encode()
        size = _HEADER_BYTES + sum(tensor.nbytes for tensor in layout.values())

        self._draft = self.path.with_name(f"{self.path.name}.sparseloom-draft")
        self.is_new = not self.path.exists() and self._start_draft(header, size)
        if not self.is_new:
            self._open(self.path)
            if os.fstat(self._file).st_size != size or not self._has_header(header):
                raise ValueError(
                    f"{self.path} is not the file of a table with this shape, dtype and "
                    f"optimizer{'' if share is None else ', on these ranks'}. "
                    "It was left as it is: choose another path, or delete it."
                )
        self._memory = mmap.mmap(self._file, size)
        self.lock = WriterLock(self.path, self._file, self._memory, _NOTE, table.accept_interrupted)
        self.lock.check_at_opening(is_reader=table.frozen)

        self.tensors = {
            name: torch.frombuffer(
                self._memory, dtype=like.dtype, count=like.numel(), offset=_HEADER_BYTES + start
            ).view(like.shape)
            for (name, like), start in zip(layout.items(), starts, strict=True)
            if like.numel() > 0
        }

    def _has_header(self, header: bytes) -> bool:
        found = os.pread(self._file, _NOTE, 0)
        return found[:_LENGTH_BYTES] == header[:_LENGTH_BYTES] and ops._safetensors_headers_agree(
            found[_LENGTH_BYTES:], header[_LENGTH_BYTES:]
        )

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


def _layout(table: TableConfig, optimizer: Optimizer, share: Share | None) -> dict[str, Tensor]:
    """Meta tensors. The widest types come first, so that every tensor is aligned."""
    if table.dynamic or table.dtype not in _FLOATS or min(table.vocabulary_size, table.dim) < 1:
        raise ValueError("TableConfig: a mapped table needs a fixed, positive size and floats")
    shape = [
        int(table.vocabulary_size) if share is None else share.end - share.first,
        int(table.dim),
    ]
    math_dtype = torch.promote_types(table.dtype, torch.float32)
    empty = functools.partial(torch.empty, device="meta")
    arrays = {"weight": empty(shape, dtype=table.dtype)} | {
        name: empty(shape[:1] if is_rowwise else shape, dtype=math_dtype)
        for name, is_rowwise in optimizer._slot_is_rowwise.items()
    }
    counters = dict.fromkeys(["seed", "step"], empty([], dtype=torch.int64))
    return counters | dict(sorted(arrays.items(), key=lambda item: -item[1].itemsize))
