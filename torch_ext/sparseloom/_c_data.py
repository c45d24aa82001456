"""Record batches on their way through Arrow's C data interface."""

import ctypes
from typing import Any

_NAMES = b"arrow_schema", b"arrow_array"
_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))


class Outgoing:
    """A batch's schema and array, which are released with this unless the trainer takes them."""

    def __init__(self, batch: Any) -> None:
        self._capsules = batch.__arrow_c_array__()
        self.addresses: list[int] = list(map(_open_capsule, self._capsules, _NAMES))


class Incoming:
    """Room for a schema and an array, which ``pyarrow.record_batch`` takes once it is filled."""

    def __init__(self) -> None:
        self._structs = (ctypes.c_int64 * 9)(), (ctypes.c_int64 * 10)()
        self.addresses = list(map(ctypes.addressof, self._structs))

    def __arrow_c_array__(self, requested_schema: object = None) -> tuple[object, ...]:
        return tuple(map(_new_capsule, self.addresses, _NAMES, (None, None)))
