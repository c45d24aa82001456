"""Loads the stand-in for cuda:0 as Python starts, and has `torch.cuda` believe in it."""

from types import SimpleNamespace

import torch

import sparseloom  # noqa: F401

for name, function in {
    "is_available": lambda: True,
    "device_count": lambda: 1,
    "current_device": lambda: 0,
    "get_device_properties": lambda *_: SimpleNamespace(name="stand-in", major=0, minor=0),
    "_lazy_init": lambda: None,
    "_exchange_device": lambda _: 0,
    "_maybe_exchange_device": lambda _: 0,
    "is_bf16_supported": lambda *_, **__: True,
    "is_current_stream_capturing": torch.ops.stand_in.is_capturing,
    "synchronize": lambda *_: None,
    "get_rng_state": lambda *_: torch.get_rng_state(),
    "set_rng_state": lambda state, *_: torch.set_rng_state(state),
}.items():
    setattr(torch.cuda, name, function)


def copy_of(storage, device):
    """Torch would make a storage with its own allocator."""
    as_tensor = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return as_tensor.to(device, copy=True).untyped_storage()


torch.UntypedStorage.clone = lambda self: copy_of(self, self.device)
torch.UntypedStorage.to = lambda self, *, device, non_blocking=False: copy_of(self, device)
