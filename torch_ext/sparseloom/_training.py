"""The C interface of libsparseloom_training (training/cli/entry.h), loaded on first use."""

import ctypes
import functools
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_size_t, c_void_p

from sparseloom._library import LIBRARY_DIR
from sparseloom._versions import pyarrow_mismatch

SAY = CFUNCTYPE(None, c_char_p)
WANTS_STOP = CFUNCTYPE(c_bool)
_SIGNATURES = {
    "own_process": (None, []),
    "main": (c_int, [c_int, POINTER(c_char_p)]),
    "main_in_group": (c_int, [c_int, POINTER(c_char_p), c_char_p]),
    "message": (c_char_p, []),
    "open": (c_int, [c_char_p, c_char_p, POINTER(c_void_p)]),
    "close": (None, [c_void_p]),
    "serve": (c_int, [c_void_p, c_char_p, c_char_p, c_size_t, c_void_p]),
    "call": (c_int, [c_int, POINTER(c_char_p), SAY, WANTS_STOP]),
}
_USER_ERROR = 2


@functools.cache
def library() -> ctypes.CDLL:
    if mismatch := pyarrow_mismatch():
        raise ImportError(mismatch)
    import pyarrow.parquet  # noqa: F401 (It loads Arrow, wherever pyarrow is installed.)

    try:
        loaded = ctypes.CDLL(str(LIBRARY_DIR / "libsparseloom_training.so"))
    except OSError as error:
        raise ImportError(f"cannot load sparseloom's trainer: {error}") from error
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(loaded, f"sparseloom_{name}")
        function.restype, function.argtypes = result, arguments
    return loaded


def checked(status: int) -> str:
    """The message of the call that returned ``status``, which is raised if the call failed."""
    message: str = library().sparseloom_message().decode(errors="replace")
    if status != 0:
        raise (ValueError if status == _USER_ERROR else RuntimeError)(message)
    return message
