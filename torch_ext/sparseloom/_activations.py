"""The op that ties looked-up rows to a variable, and the mailbox of their gradients."""

import torch
from torch import Tensor

from sparseloom._library import ops
from sparseloom._torch_private import disable_dynamo, register_ordered_effect

# Without this, torch.compile would merge two equal deposits into one.
_library = torch.library.Library("sparseloom", "FRAGMENT")
register_ordered_effect(_library, "sparseloom::_deposit_gradient")


def tpu_embedding_activations(
    embedding_variable: Tensor, sliced_activations: Tensor, table_id: int, lookup_id: int
) -> Tensor:
    """A copy of ``sliced_activations``, whose gradient backward leaves for ``take_gradients``."""
    return ops.tpu_embedding_activations(
        embedding_variable, sliced_activations, table_id, lookup_id
    )


@disable_dynamo
def take_gradients(variable: Tensor) -> dict[tuple[int, int], Tensor]:
    """Returns and clears what backward collected for a variable, by ``(table_id, lookup_id)``."""
    keys, gradients = ops._take_gradients(variable)
    return {(keys[2 * i], keys[2 * i + 1]): gradient for i, gradient in enumerate(gradients)}
