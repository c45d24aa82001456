"""A step is a call to time, which gives its results. The peers' scripts use this too."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

Step = Callable[[], Sequence[Tensor]]


def training_step(
    function: Callable[..., Tensor], upstream: Tensor | np.ndarray, *inputs: Tensor | np.ndarray
) -> Step:
    """Forward and backward; gives the result and the gradients."""
    leaves = [as_tensor(each).detach().requires_grad_() for each in inputs]
    gradient = as_tensor(upstream)

    def step() -> Sequence[Tensor]:
        result = function(*leaves)
        return [result, *torch.autograd.grad(result, leaves, gradient)]

    return step


def as_tensor(values: Tensor | np.ndarray) -> Tensor:
    """An array is copied, since torch aligns its memory and NumPy does not."""
    return values if isinstance(values, Tensor) else torch.tensor(values)


def as_arrays(results: Sequence[Tensor]) -> list[np.ndarray]:
    return [result.detach().numpy() for result in results]
