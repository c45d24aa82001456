"""Other libraries that benchmarks compare with."""

import torch

# PyTorch Geometric's import calls TorchScript, which the newest torch no longer has.
if not hasattr(torch.jit, "script"):
    vars(torch.jit)["script"] = lambda function: function

import torch_geometric.nn as geometric_layers
import torch_geometric.utils as geometric

__all__ = ["geometric", "geometric_layers"]
