"""What the graph layers share: their arguments, and the patterns that they keep."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, cast
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from sparseloom._csr import CSR, Reduce
from sparseloom._pattern import Pattern, is_traced

Channels = int | tuple[int, int]
Nodes = Tensor | tuple[Tensor, Tensor | None]
Edges = Tensor | CSR | Pattern
Size = tuple[int | None, int | None] | None
Flow = Literal["source_to_target"]

_REDUCTIONS = {"add": "sum", "sum": "sum", "mean": "mean", "max": "max", "min": "min"}


@dataclass
class _KnownGraph:
    edge_index: Tensor  # a copy, since the user may write to theirs
    pattern: Pattern

    def matches(self, edge_index: Tensor, shape: tuple[int, int]) -> bool:
        return (
            self.pattern.shape == shape
            and self.edge_index.dtype == edge_index.dtype
            and self.edge_index.device == edge_index.device
            and torch.equal(self.edge_index, edge_index)
        )


# So that a model's layers sort a graph once. It lasts only while a layer holds it.
_latest_graphs: WeakValueDictionary[tuple[Any, ...], _KnownGraph] = WeakValueDictionary()


def pair_of(channels: Channels) -> tuple[int, int]:
    return (channels, channels) if isinstance(channels, int) else channels


def sources_and_targets(x: Nodes) -> tuple[Tensor, Tensor | None]:
    return (x, x) if isinstance(x, Tensor) else (x[0], x[1])


class GraphLayer(nn.Module):
    in_channels: Channels
    out_channels: int
    _graph: _KnownGraph | None = None

    def __init__(self, flow: Flow) -> None:
        super().__init__()
        if flow != "source_to_target":
            raise ValueError(
                f"{self._name}: flow must be 'source_to_target', but is {flow!r}; "
                "to reverse the edges, pass edge_index.flip(0)"
            )
        self.flow = flow

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _reduction(self, aggr: object) -> Reduce:
        if not isinstance(aggr, str) or aggr not in _REDUCTIONS:
            raise ValueError(f"{self._name}: aggr must be one of {[*_REDUCTIONS]}, but is {aggr!r}")
        return cast(Reduce, _REDUCTIONS[aggr])

    def reset_parameters(self) -> None:
        for child in self.children():
            reset(child)

    def _pattern_for(
        self, edges: Edges, sources: Tensor, targets: Tensor | None, size: Size = None
    ) -> Pattern:
        if sources.dim() < 2:
            raise ValueError(f"{self._name}: x must be [nodes, channels], but is {sources.shape}")
        found = sources.size(-2), None if targets is None else targets.size(-2)
        given = size or (None, None)
        for count, expected in zip(found, given, strict=True):
            if count is not None and expected is not None and count != expected:
                raise ValueError(f"{self._name}: size is {size}, but x has {count} nodes")
        rows = found[1] if found[1] is not None else given[1]

        if isinstance(edges, (CSR, Pattern)):
            shape = (edges.shape[0] if rows is None else rows, found[0])
            if edges.shape != shape:
                raise ValueError(
                    f"{self._name}: the matrix must have a row for each target and a column for "
                    f"each source, {shape}, but has shape {edges.shape}"
                )
            return edges.pattern if isinstance(edges, CSR) else edges
        if not isinstance(edges, Tensor) or edges.layout != torch.strided:
            raise TypeError(
                f"{self._name}: edge_index must be a [2, edges] tensor or an sl.CSR; "
                "sl.CSR.from_torch converts a torch.sparse tensor whose rows are targets"
            )
        return self._pattern_of(edges, (found[0] if rows is None else rows, found[0]))

    def _pattern_of(self, edge_index: Tensor, shape: tuple[int, int]) -> Pattern:
        if is_traced():
            return CSR.from_edge_index(edge_index, (shape[1], shape[0])).pattern
        if type(edge_index) is not Tensor:  # such as PyTorch Geometric's EdgeIndex
            plain = torch.empty(edge_index.shape, dtype=edge_index.dtype, device=edge_index.device)
            edge_index = plain.copy_(edge_index)
        key = shape, edge_index.shape, edge_index.device
        for graph in (self._graph, _latest_graphs.get(key)):
            if graph is not None and graph.matches(edge_index, shape):
                break
        else:
            pattern = CSR.from_edge_index(edge_index, (shape[1], shape[0])).pattern
            graph = _latest_graphs[key] = _KnownGraph(edge_index.clone(), pattern)
        self._graph = graph
        return graph.pattern

    def _checked_features(self, edge_attr: Tensor, pattern: Pattern) -> Tensor:
        if edge_attr.dim() not in (1, 2) or edge_attr.size(0) != pattern.nnz:
            raise ValueError(
                f"{self._name}: edge_attr must have a row for each of the {pattern.nnz} edges, "
                f"but has shape {tuple(edge_attr.shape)}"
            )
        if pattern._edge_order is None:
            raise ValueError(
                f"{self._name}: the matrix has no order of edges to match their features to; "
                "make it with sl.CSR.from_edge_index"
            )
        return edge_attr if edge_attr.dim() == 2 else edge_attr.unsqueeze(1)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_graph": None}

    def __repr__(self) -> str:
        return f"{self._name}({self.in_channels}, {self.out_channels}{self.extra_repr()})"


def reset(module: Any) -> None:
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()
    elif isinstance(module, nn.Module):
        for child in module.children():
            reset(child)


def on_entries(pattern: Pattern, per_edge: Tensor) -> CSR:
    return CSR.from_pattern(pattern, per_edge).with_edge_values(per_edge)
