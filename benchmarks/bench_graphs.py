"""Each graph layer against PyTorch Geometric's, forward and backward, in float32 on one thread."""

import argparse
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.io
import torch
from torch import Tensor, nn

import sparseloom as sl
import workloads
from harness import as_ratio, best_times, milliseconds, peak_bytes, print_header, print_row, threads
from peers import geometric, geometric_layers
from steps import Step

WIDTH, HEADS, EDGE_DIM = 64, 4, 8
COLUMNS = ("layer", "ours", "PyG's best form", "its time", "ratio", "our memory", "its memory")


class Layer(NamedTuple):
    make: Callable[[Any], nn.Module]  # from either library's module of layers
    has_edges: bool = False


def _with_heads(name: str, **options: int) -> Layer:
    def make(layers: Any) -> Any:
        return getattr(layers, name)(WIDTH, WIDTH // HEADS, HEADS, **options)

    return Layer(make, has_edges=bool(options))


LAYERS = {
    "GCN": Layer(lambda layers: layers.GCNConv(WIDTH, WIDTH)),
    "SAGE": Layer(lambda layers: layers.SAGEConv(WIDTH, WIDTH)),
    "SAGE, max": Layer(lambda layers: layers.SAGEConv(WIDTH, WIDTH, "max")),
    "GAT": _with_heads("GATConv"),
    "GAT, edge features": _with_heads("GATConv", edge_dim=EDGE_DIM),
    "GATv2": _with_heads("GATv2Conv"),
    "GATv2, edge features": _with_heads("GATv2Conv", edge_dim=EDGE_DIM),
    "Transformer": _with_heads("TransformerConv"),
    "Transformer, edge features": _with_heads("TransformerConv", edge_dim=EDGE_DIM),
    "GINE": Layer(lambda layers: layers.GINEConv(nn.Linear(WIDTH, WIDTH), edge_dim=EDGE_DIM), True),
}


def real_graphs() -> dict[str, Tensor]:
    """Those beside the checkout, or else a generated one. Both directions, sorted by source."""
    data = workloads.REAL_MATRICES.parent
    if not data.exists():
        graphs = {"a generated graph": workloads.graph(nodes=20_000).tocoo().coords}
    else:
        graphs = {
            "Tolokers": np.loadtxt(data / "tolokers/edges.csv.gz", delimiter=",", skiprows=1).T,
            "Pubmed": scipy.io.mmread(data / "matrices/pubmed_graph.mtx").coords,
        }
    edges = {name: torch.tensor(np.array(ends), dtype=torch.int64) for name, ends in graphs.items()}
    # PyTorch Geometric's forms of a layer disagree about a graph that has loops.
    return {name: geometric.to_undirected(e[:, e[0] != e[1]]) for name, e in edges.items()}


def step_of(layer: Any, x: Tensor, graphs: Sequence[Any], edges: Sequence[Tensor]) -> Step:
    """Takes the graphs in turn. Gives the result and the gradient of `x`."""
    upstream, turns = x.detach().cos(), itertools.cycle(graphs)

    def step() -> Sequence[Tensor]:
        out = layer(x, next(turns), *edges)
        return out, torch.autograd.grad(out, [x, *layer.parameters()], upstream)[0]

    return step


def peer_steps(
    layer: Layer, state: dict[str, Tensor], x: Tensor, graphs: list[Tensor], edges: list[Tensor]
) -> dict[str, Step]:
    def made() -> Any:
        theirs: Any = layer.make(geometric_layers)
        theirs.load_state_dict(state)
        theirs.cached = len(graphs) == 1
        return theirs

    torch.compiler.reset()
    steps = {
        "eager": step_of(made(), x, graphs, edges),
        "compiled": step_of(torch.compile(made()), x, graphs, edges),
    }
    if made().fuse and not edges and len(graphs) == 1:
        adjacency = geometric.to_torch_csr_tensor(graphs[0].flip(0), size=len(x))
        steps["sparse adjacency"] = step_of(made(), x, [adjacency], edges)
    return steps


def report(name: str, layer: Layer, graphs: list[Tensor]) -> None:
    x = torch.randn(int(graphs[0].max()) + 1, WIDTH, requires_grad=True)
    edges = [torch.randn(graphs[0].size(1), EDGE_DIM)] * layer.has_edges
    ours = layer.make(sl.nn)
    steps = peer_steps(layer, ours.state_dict(), x, graphs, edges)
    step = step_of(ours, x, graphs, edges)
    expected = step()
    for peer in steps.values():
        for found, wanted in zip(peer(), expected, strict=True):
            # A ReLU whose input rounds to the other side of 0 changes a few elements.
            assert (found - wanted).norm() < 1e-3 * wanted.norm()
    first = best_times(steps, rounds=1)  # A second call may compile again.
    close = {name: steps[name] for name in steps if first[name] < 2 * min(first.values())}
    times = best_times({"ours": step, **close}, rounds=7)
    best = min(close, key=times.__getitem__)
    print_row(
        name,
        milliseconds(times["ours"]),
        best,
        milliseconds(times[best]),
        as_ratio(times[best] / times["ours"]),
        *(f"{peak_bytes(each) / 1e6:.0f} MB" for each in (step, steps[best])),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(LAYERS), default=list(LAYERS))
    names = parser.parse_args().only
    warnings.filterwarnings("ignore", message="Sparse")
    torch.manual_seed(0)
    with threads(1):
        for graph, edge_index in real_graphs().items():
            print_header(f"Layers on {graph}", COLUMNS)
            for name in names:
                report(name, LAYERS[name], [edge_index])
        # The last graph is the smallest, where sorting the edges weighs most.
        print_header(f"Layers on {graph}, with a new edge_index at each step", COLUMNS)
        shuffled = [edge_index[:, torch.randperm(edge_index.size(1))] for _ in range(2)]
        for name in names:
            report(name, LAYERS[name], shuffled)


if __name__ == "__main__":
    main()
