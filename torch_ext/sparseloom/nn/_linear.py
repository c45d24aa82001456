"""Linear maps that start as PyTorch Geometric's do. A width of -1 is taken from the first input."""

import math

import torch
from torch import Tensor, nn


def glorot_(tensor: Tensor) -> None:
    bound = math.sqrt(6 / (tensor.size(-2) + tensor.size(-1)))
    nn.init.uniform_(tensor, -bound, bound)


class GlorotLinear(nn.Linear):
    def reset_parameters(self) -> None:
        super().reset_parameters()
        glorot_(self.weight)


class LazyLinear(nn.LazyLinear):
    def reset_parameters(self) -> None:
        """Torch's does nothing if a state dict, and no input, has given the width."""
        if not nn.parameter.is_lazy(self.weight):
            self.in_features = self.weight.size(1)
        super().reset_parameters()


class LazyGlorotLinear(LazyLinear):
    cls_to_become = GlorotLinear

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.in_features > 0:
            glorot_(self.weight)


def linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias) if inputs > 0 else LazyLinear(outputs, bias)


def glorot_linear(inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
    return GlorotLinear(inputs, outputs, bias) if inputs > 0 else LazyGlorotLinear(outputs, bias)


def as_affine(module: nn.Module, like: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix and the bias of a map of rows like these, for kernels that apply it themselves.

    They are found by calling the module, so that what wraps it or hooks into it still counts.
    """
    basis = torch.eye(like.size(-1) + 1, like.size(-1), dtype=like.dtype, device=like.device)
    images = module(basis)
    return (images[:-1] - images[-1]).T, images[-1]
