"""Gives a mapped file one writer, and tells whether the last one left it whole.

The writer keeps a note in white space, so that other readers pass over it: which boot of which
machine it runs in, and whether it is in a step. A blank note means that all is on the disk.
"""

import fcntl
import functools
import gc
import mmap
import os
import weakref
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

NOTE_BYTES = 33
_BLANK = b" " * NOTE_BYTES
_BETWEEN_STEPS, _IN_A_STEP = b"\n\t"

_locks: "weakref.WeakSet[WriterLock]" = weakref.WeakSet()


@functools.cache
def _note_of_this_boot() -> bytes:
    boot = zlib.crc32(Path("/proc/sys/kernel/random/boot_id").read_bytes())
    return bytes([*(b" \t"[boot >> bit & 1] for bit in range(NOTE_BYTES - 1)), _BETWEEN_STEPS])


class WriterLock:
    """Taken at the first write, and held for as long as this object lives."""

    def __init__(
        self, path: Path, file: int, memory: mmap.mmap, note: int, accepts_interrupted: bool
    ):
        self._path, self._file, self._memory = path, file, memory
        self._note = slice(note, note + NOTE_BYTES)
        self._accepts_interrupted = accepts_interrupted
        self._holder: int | None = None  # the process

    @property
    def is_held(self) -> bool:
        return self._holder == os.getpid()

    def check_at_opening(self, is_reader: bool) -> None:
        if self._memory[self._note] == _BLANK:
            return
        if (file := self._take_over(fcntl.LOCK_SH)) is not None:
            os.close(file)
        # A module of this process may be about to make way for this one, as in a notebook.
        elif not is_reader and not any(map(self._is_held_by, _locks)):
            raise self._second_writer()

    def _is_held_by(self, other: "WriterLock") -> bool:
        return other.is_held and os.path.sameopenfile(self._file, other._file)

    def acquire(self) -> None:
        if self.is_held:
            return
        if (file := self._take_over(fcntl.LOCK_EX)) is None:
            gc.collect()  # The holder may be a module that is already out of use.
            if (file := self._take_over(fcntl.LOCK_EX)) is None:
                raise self._second_writer()
        self._holder = os.getpid()
        _locks.add(self)
        weakref.finalize(self, _release, file, self._memory, self._note, self._holder)
        self._memory[self._note] = _note_of_this_boot()
        self._memory.flush(0, self._note.stop)

    def _take_over(self, kind: int) -> int | None:
        """A descriptor that holds the lock, unless there is a writer."""
        # Opened anew, since a forked child shares the locks of the descriptors that it inherits.
        file = os.open(f"/proc/self/fd/{self._file}", os.O_RDWR)
        try:
            fcntl.flock(file, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(file)
            return None
        # What a writer wrote outlives its process, but not its machine.
        note = self._memory[self._note]
        if note not in (_BLANK, _note_of_this_boot()) and not self._accepts_interrupted:
            os.close(file)
            raise RuntimeError(
                f"{self._path} may hold part of a step, since its last writer was cut short. To go "
                "on with its rows as they are, or to load a checkpoint over them, give its "
                "TableConfig accept_interrupted=True. To start again, delete it."
            )
        if note != _BLANK:
            _finish(self._memory, self._note)
        return file

    def _second_writer(self) -> RuntimeError:
        return RuntimeError(
            f"{self._path} is being written by another module or process, and a table can have "
            "only one writer. Choose another path, let go of the other module, or open the table "
            "with frozen=True to read it."
        )

    def mark(self, state: int) -> None:
        self._memory[self._note.stop - 1] = state


@contextmanager
def writing(locks: Sequence[WriterLock]) -> Iterator[None]:
    for lock in locks:
        lock.acquire()
    try:
        for lock in locks:
            lock.mark(_IN_A_STEP)
        yield
    finally:  # The engine refuses a change before it starts on it.
        for lock in locks:
            lock.mark(_BETWEEN_STEPS)


def _finish(memory: mmap.mmap, note: slice) -> None:
    memory.flush()
    memory[note] = _BLANK


def _release(file: int, memory: mmap.mmap, note: slice, holder: int) -> None:
    if holder == os.getpid() and memory[note] == _note_of_this_boot():
        _finish(memory, note)
        fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough while a forked child has it open.
    os.close(file)
