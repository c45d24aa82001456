from __future__ import annotations

import torch
from torch import Tensor, nn

from sparseloom._csr import CSR, matmul
from sparseloom._library import ops
from sparseloom.nn._layer import Edges, Flow, GraphLayer, on_entries
from sparseloom.nn._linear import glorot_linear


class GCNConv(GraphLayer):
    """``D^-1/2 (A + I) D^-1/2 X W + b``, after Kipf and Welling (2017).

    ``cached`` changes nothing, since a graph that comes again is always reused. The values of an
    ``sl.CSR`` are its weights, unless ``edge_weight`` is given.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        improved: bool = False,
        cached: bool = False,
        add_self_loops: bool | None = None,
        normalize: bool = True,
        bias: bool = True,
        *,
        aggr: str = "add",
        flow: Flow = "source_to_target",
    ) -> None:
        super().__init__(flow)
        if add_self_loops and not normalize:
            raise ValueError("GCNConv: add_self_loops needs normalize")
        self.in_channels, self.out_channels = in_channels, out_channels
        self.improved, self.cached, self.normalize = improved, cached, normalize
        self.add_self_loops = normalize if add_self_loops is None else add_self_loops
        self.aggr, self._reduce = aggr, self._reduction(aggr)
        self.lin = glorot_linear(in_channels, out_channels)
        self.bias = nn.Parameter(torch.zeros(out_channels)) if bias else None

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, edge_index: Edges, edge_weight: Tensor | None = None) -> Tensor:
        if not isinstance(x, Tensor):
            raise ValueError("GCNConv: x must be one tensor; for a bipartite graph, use SAGEConv")
        pattern = self._pattern_for(edge_index, x, x)
        weights = edge_index.values if isinstance(edge_index, CSR) else None
        if edge_weight is not None:
            if edge_weight.numel() != pattern.nnz:
                raise ValueError(
                    f"GCNConv: edge_weight must have a number for each of the {pattern.nnz} edges, "
                    f"but has shape {tuple(edge_weight.shape)}"
                )
            weights = on_entries(pattern, edge_weight.flatten()).values
        # PyTorch Geometric heeds `improved` only where there are weights.
        loop_weight = 2.0 if self.improved and weights is not None else 1.0

        x = self.lin(x)
        dtype = torch.promote_types(x.dtype, torch.float32)
        weights = x.new_ones(pattern.nnz, dtype=dtype) if weights is None else weights.to(dtype)
        A = CSR.from_pattern(pattern, weights)
        if self.add_self_loops:
            A = CSR._from_parts(ops._csr_with_self_loops(*A._stored(), loop_weight), A.shape, True)
        if self.normalize:
            A = A.with_values(ops._csr_normalize_by_degrees(*A._stored()))
        out = matmul(A.to(x.dtype), x.movedim(-2, 0), self._reduce).movedim(0, -2)
        return out if self.bias is None else out + self.bias
