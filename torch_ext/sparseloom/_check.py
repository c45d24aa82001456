"""Errors that a GPU finds after the call that caused them has returned."""

from sparseloom._library import ops


def check() -> None:
    """Waits for the GPUs, and raises the first bad index that sparseloom's kernels found there.

    Without this call, a later op raises it. On the CPU every op raises at once, so this does
    nothing.
    """
    ops.check()
