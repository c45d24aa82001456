from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sparseloom._functional import aggregate
from sparseloom._pattern import Pattern
from sparseloom.nn._layer import (
    Channels,
    Edges,
    Flow,
    GraphLayer,
    Nodes,
    Size,
    pair_of,
    sources_and_targets,
)
from sparseloom.nn._linear import linear


class SAGEConv(GraphLayer):
    """``W_l aggr(x_j) + W_r x_i``, after Hamilton, Ying and Leskovec (2017).

    With a list as ``aggr``, its aggregates stand side by side.
    """

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        aggr: str | Sequence[str] = "mean",
        normalize: bool = False,
        root_weight: bool = True,
        project: bool = False,
        bias: bool = True,
        *,
        flow: Flow = "source_to_target",
    ) -> None:
        super().__init__(flow)
        self.in_channels, self.out_channels, self.aggr = in_channels, out_channels, aggr
        self.normalize, self.root_weight, self.project = normalize, root_weight, project
        names = aggr if isinstance(aggr, (list, tuple)) and aggr else [aggr]
        self._reductions = [self._reduction(name) for name in names]
        sources, targets = pair_of(in_channels)
        if project:
            if sources <= 0:
                raise ValueError("SAGEConv: project needs in_channels to be known")
            self.lin = linear(sources, sources)
        self.lin_l = linear(sources * len(names), out_channels, bias)
        if root_weight:
            self.lin_r = linear(targets, out_channels, bias=False)

    def forward(self, x: Nodes, edge_index: Edges, size: Size = None) -> Tensor:
        sources, targets = sources_and_targets(x)
        pattern = self._pattern_for(edge_index, sources, targets, size)
        if self.project:
            sources = self.lin(sources).relu()
        out = self._from_neighbours(pattern, sources.movedim(-2, 0)).movedim(0, -2)
        if self.root_weight and targets is not None:
            out = out + self.lin_r(targets)
        return nn.functional.normalize(out, dim=-1) if self.normalize else out

    def _from_neighbours(self, pattern: Pattern, x: Tensor) -> Tensor:
        # The map may come before a mean, which then has fewer columns to add up.
        targets, sources = pattern.shape
        if self._reductions == ["mean"] and self.out_channels < x.size(-1) and sources <= targets:
            is_alone = (pattern._crow.diff() == 0).view(-1, *[1] * (x.dim() - 1))
            means = aggregate(pattern, self.lin_l(x), "mean")
            return torch.where(is_alone, self.lin_l(x.new_zeros(1, x.size(-1))), means)
        parts = [aggregate(pattern, x, reduce) for reduce in self._reductions]
        return self.lin_l(parts[0] if len(parts) == 1 else torch.cat(parts, -1))

    def extra_repr(self) -> str:
        return f", aggr={self.aggr}"
