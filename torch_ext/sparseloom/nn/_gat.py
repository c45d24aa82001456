from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from sparseloom._csr import CSR, matmul
from sparseloom._functional import message_scores, softmax
from sparseloom._library import ops
from sparseloom._pattern import Pattern
from sparseloom.nn._heads import Attended, AttentionLayer, by_edges, edge_numbers
from sparseloom.nn._layer import (
    Channels,
    Edges,
    Flow,
    Nodes,
    Size,
    on_entries,
    pair_of,
    sources_and_targets,
)
from sparseloom.nn._linear import glorot_, glorot_linear
from sparseloom.nn._loops import FILLS, FillValue, Looped


def _dots(rows: Tensor, *vectors: Tensor) -> tuple[Tensor, ...]:
    """Of each head's rows with each of its vectors. One product with blocks is faster than sums."""
    stacked = torch.cat(vectors)
    heads = torch.eye(stacked.size(1), dtype=stacked.dtype, device=stacked.device)
    blocks = (heads[:, :, None] * stacked[:, None]).flatten(2).flatten(0, 1)
    return nn.functional.linear(rows.flatten(1), blocks).chunk(len(vectors), 1)


class _GraphAttention(AttentionLayer):
    """All of GAT but its scores."""

    def _set_options(
        self,
        negative_slope: float,
        add_self_loops: bool,
        fill_value: FillValue,
        bias: bool,
        residual: bool,
    ) -> None:
        if isinstance(fill_value, str) and fill_value not in FILLS:
            raise ValueError(
                f"{self._name}: fill_value must be a number, a tensor or one of {list(FILLS)}, "
                f"but is {fill_value!r}"
            )
        self.negative_slope, self.add_self_loops = negative_slope, add_self_loops
        self.fill_value, self.residual = fill_value, residual
        width = self.heads * self.out_channels
        self.lin_edge = None if self.edge_dim is None else glorot_linear(self.edge_dim, width)
        targets = pair_of(self.in_channels)[1]
        self.res = glorot_linear(targets, self._out_width) if residual else None
        self.bias = nn.Parameter(torch.empty(self._out_width)) if bias else None
        self.reset_parameters()

    def _attention_vector(self) -> nn.Parameter:
        return nn.Parameter(torch.empty(1, self.heads, self.out_channels))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for name, parameter in self.named_parameters(recurse=False):
            (nn.init.zeros_ if name == "bias" else glorot_)(parameter)

    def _attend(
        self,
        pattern: Pattern,
        weigh: Callable[[Pattern, CSR | None], CSR],
        messages: Tensor,
        x_targets: Tensor | None,
        edge_attr: Tensor | None,
        return_attention_weights: bool | None,
    ) -> Attended:
        edges = None
        if edge_attr is not None:
            edges = on_entries(pattern, self._checked_features(edge_attr, pattern))
        looped = Looped(pattern) if self.add_self_loops else None
        if looped is not None:
            pattern = looped.pattern
            edges = None if edges is None else looped.features(edges, self.fill_value)
        weights = self._dropped(weigh(pattern, edges))
        out = self._merge_heads(matmul(weights, messages, self._reduce))
        if self.res is not None and x_targets is not None:
            out = out + self.res(x_targets)
        if self.bias is not None:
            out = out + self.bias
        if not return_attention_weights:
            return out
        numbers = edge_numbers(weights) if looped is None else looped.edge_numbers()
        return out, by_edges(weights, numbers)


class GATConv(_GraphAttention):
    """Graph attention, after Veličković et al. (2018).

    As in PyTorch Geometric, a layer with no ``edge_dim`` does not use ``edge_attr``.
    """

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        add_self_loops: bool = True,
        edge_dim: int | None = None,
        fill_value: FillValue = "mean",
        bias: bool = True,
        residual: bool = False,
        *,
        aggr: str = "add",
        flow: Flow = "source_to_target",
    ) -> None:
        super().__init__(in_channels, out_channels, heads, concat, dropout, edge_dim, aggr, flow)
        self.lin = self.lin_src = self.lin_dst = None
        if isinstance(in_channels, int):
            self.lin = glorot_linear(in_channels, heads * out_channels)
        else:
            self.lin_src, self.lin_dst = (
                glorot_linear(n, heads * out_channels) for n in in_channels
            )
        self.att_src, self.att_dst = self._attention_vector(), self._attention_vector()
        self.att_edge = None if edge_dim is None else self._attention_vector()
        self._set_options(negative_slope, add_self_loops, fill_value, bias, residual)

    def forward(
        self,
        x: Nodes,
        edge_index: Edges,
        edge_attr: Tensor | None = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
    ) -> Attended:
        x_sources, x_targets = sources_and_targets(x)
        graph = self._pattern_for(edge_index, x_sources, x_targets, size)
        sources = self._mapped(self.lin_src, x_sources)
        source_scores, target_scores = _dots(sources, self.att_src, self.att_dst)
        if x_targets is None:
            target_scores = source_scores.new_zeros(graph.shape[0], self.heads)
        elif x_targets is not x_sources or self.lin is None:
            (target_scores,) = _dots(self._mapped(self.lin_dst, x_targets), self.att_dst)

        def weigh(pattern: Pattern, edges: CSR | None) -> CSR:
            bias = None
            if edges is not None and self.att_edge is not None:
                to_scores = (
                    self._edge_projection(edges.values) * self.att_edge[0, :, :, None]
                ).sum(1)
                bias = edges.values @ to_scores.T
            weights = ops._pattern_graph_attention_weights(
                *pattern._stored(), target_scores, source_scores, self.negative_slope, bias
            )
            return CSR._wrap(pattern, weights)

        edge_attr = None if self.lin_edge is None else edge_attr
        return self._attend(graph, weigh, sources, x_targets, edge_attr, return_attention_weights)

    def _mapped(self, own: nn.Module | None, x: Tensor) -> Tensor:
        lin = own or self.lin
        assert lin is not None
        return self._split_heads(lin(x))


class GATv2Conv(_GraphAttention):
    """Graph attention whose ranking of sources depends on the target, after Brody et al. (2022)."""

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        add_self_loops: bool = True,
        edge_dim: int | None = None,
        fill_value: FillValue = "mean",
        bias: bool = True,
        share_weights: bool = False,
        residual: bool = False,
        *,
        aggr: str = "add",
        flow: Flow = "source_to_target",
    ) -> None:
        super().__init__(in_channels, out_channels, heads, concat, dropout, edge_dim, aggr, flow)
        self.share_weights = share_weights
        (sources, targets), width = pair_of(in_channels), heads * out_channels
        self.lin_l = glorot_linear(sources, width, bias)
        self.lin_r = self.lin_l if share_weights else glorot_linear(targets, width, bias)
        self.att = self._attention_vector()
        self._set_options(negative_slope, add_self_loops, fill_value, bias, residual)

    def forward(
        self,
        x: Nodes,
        edge_index: Edges,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Attended:
        x_sources, x_targets = sources_and_targets(x)
        if x_targets is None:
            raise ValueError("GATv2Conv: x must have the features of the targets too")
        graph = self._pattern_for(edge_index, x_sources, x_targets)
        sources = self._split_heads(self.lin_l(x_sources))
        is_shared = x_targets is x_sources and self.share_weights
        targets = sources if is_shared else self._split_heads(self.lin_r(x_targets))

        def weigh(pattern: Pattern, edges: CSR | None) -> CSR:
            scores = message_scores(
                pattern,
                self.att[0],
                sources,
                targets=targets,
                edges=edges,
                projection=None if edges is None else self._edge_projection(edges.values),
                negative_slope=self.negative_slope,
            )
            return softmax(scores)

        return self._attend(graph, weigh, sources, x_targets, edge_attr, return_attention_weights)
