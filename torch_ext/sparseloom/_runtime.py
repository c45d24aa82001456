"""What the library holds for the whole process: errors from GPUs, and spare memory."""

from sparseloom._library import ops


def check() -> None:
    """Waits for the GPUs, and raises the first bad index that sparseloom's kernels found there.

    Without this call, a later op raises it. On the CPU every op raises at once, so this does
    nothing.
    """
    ops.check()


def empty_cache() -> None:
    """Returns to the system the CPU memory that sparseloom keeps for its next results."""
    ops._empty_cache()
