from __future__ import annotations

import torch
from torch import Tensor

from sparseloom._functional import aggregate, attention, message_scores, softmax
from sparseloom.nn._heads import Attended, AttentionLayer, by_edges, edge_numbers
from sparseloom.nn._layer import Channels, Edges, Flow, Nodes, pair_of, sources_and_targets
from sparseloom.nn._linear import linear


class TransformerConv(AttentionLayer):
    """Dot-product attention with edges in its keys and values, after Shi et al. (2021)."""

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        beta: bool = False,
        dropout: float = 0.0,
        edge_dim: int | None = None,
        bias: bool = True,
        root_weight: bool = True,
        *,
        aggr: str = "add",
        flow: Flow = "source_to_target",
    ) -> None:
        super().__init__(in_channels, out_channels, heads, concat, dropout, edge_dim, aggr, flow)
        self.beta, self.root_weight = beta and root_weight, root_weight
        (sources, targets), width = pair_of(in_channels), heads * out_channels
        self.lin_key = linear(sources, width, bias)
        self.lin_query = linear(targets, width, bias)
        self.lin_value = linear(sources, width, bias)
        self.lin_edge = None if edge_dim is None else linear(edge_dim, width, bias=False)
        self.lin_skip = linear(targets, self._out_width, bias)
        self.lin_beta = linear(3 * self._out_width, 1, bias=False) if self.beta else None

    def forward(
        self,
        x: Nodes,
        edge_index: Edges,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Attended:
        sources, targets = sources_and_targets(x)
        if targets is None:
            raise ValueError("TransformerConv: x must have the features of the targets too")
        if edge_attr is None and self.lin_edge is not None:
            raise ValueError("TransformerConv: with an edge_dim, edge_attr must be given")
        pattern = self._pattern_for(edge_index, sources, targets)
        query = self._split_heads(self.lin_query(targets))
        key = self._split_heads(self.lin_key(sources))
        value = self._split_heads(self.lin_value(sources))

        if edge_attr is None and return_attention_weights is None and self._reduce == "sum":
            dropout = self.dropout if self.training else 0.0
            return self._with_root(
                attention(query, key, value, pattern, dropout_p=dropout), targets
            )
        edges = None if edge_attr is None else self._checked_features(edge_attr, pattern)
        projection = None if edges is None else self._edge_projection(edges)
        query = query * self.out_channels**-0.5
        weights = softmax(message_scores(pattern, query, key, edges=edges, projection=projection))
        out = aggregate(
            self._dropped(weights), value, self._reduce, edges=edges, projection=projection
        )
        out = self._with_root(out, targets)
        # As in PyTorch Geometric, False returns them too, and they are those before dropout.
        if return_attention_weights is None:
            return out
        return out, by_edges(weights, edge_numbers(weights))

    def _with_root(self, attended: Tensor, x: Tensor) -> Tensor:
        out = self._merge_heads(attended)
        if not self.root_weight:
            return out
        root = self.lin_skip(x)
        if self.lin_beta is None:
            return out + root
        gate = self.lin_beta(torch.cat([out, root, out - root], -1)).sigmoid()
        return gate * root + (1 - gate) * out
