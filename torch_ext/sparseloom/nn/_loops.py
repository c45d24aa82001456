"""A graph with a loop at each node, and its edges' features."""

from __future__ import annotations

import torch
from torch import Tensor

from sparseloom._csr import CSR
from sparseloom._functional import sum as sum_entries
from sparseloom._library import ops
from sparseloom._pattern import Pattern

FillValue = float | Tensor | str

_SCATTERS = {"min": "amin", "max": "amax", "mul": "prod"}
FILLS = ("add", "sum", "mean", *_SCATTERS)


class Looped:
    """Its pattern has new loops in place of those of ``graph``, and no order of edges."""

    def __init__(self, graph: Pattern) -> None:
        crow, col, origins, self._loops = ops._pattern_with_self_loops(*graph._stored())
        self.pattern = Pattern._from_stored(crow, col, graph.shape, may_repeat=True)
        self._graph, self._origins = graph, origins

    def edge_numbers(self) -> Tensor:
        """Which edge each entry is. The loops are numbered after the graph's edges."""
        numbers, order = self._origins, self._graph._edge_order
        if order is not None:
            numbers = torch.nn.functional.pad(order, (0, 1)).index_select(0, numbers)
        nodes = torch.arange(self._loops.size(0), device=numbers.device)
        return numbers.index_copy(0, self._loops, self._graph.nnz + nodes)

    def features(self, edges: CSR, fill_value: FillValue) -> CSR:
        """Those of each entry. A name as ``fill_value`` reduces those of a node's other edges."""
        blank = edges.values.new_zeros(self._loops.size(0), edges.values.size(1))
        features = torch.nn.functional.pad(edges.values, (0, 0, 0, 1))
        features = features.index_select(0, self._origins).index_fill_(0, self._loops, 0)
        if isinstance(fill_value, str):
            filling = self._reduced(features, fill_value)[: blank.size(0)]
        else:
            filling = blank + torch.as_tensor(fill_value, dtype=blank.dtype, device=blank.device)
        return CSR.from_pattern(self.pattern, features.index_copy(0, self._loops, filling))

    def _reduced(self, features: Tensor, how: str) -> Tensor:
        if how not in _SCATTERS:
            sums = sum_entries(CSR.from_pattern(self.pattern, features), -1)
            others = (self.pattern._crow.diff() - 1).clamp_min(1).unsqueeze(1)
            return sums / others if how == "mean" else sums
        # The loops themselves go to a spare row.
        rows = self.pattern.shape[0]
        targets = self.pattern.indices()[0].index_fill(0, self._loops, rows)
        start = features.new_full((rows + 1, features.size(1)), how == "mul")
        index = targets.unsqueeze(1).expand_as(features)
        return start.scatter_reduce(0, index, features, _SCATTERS[how], include_self=False)
