"""Each layer against PyTorch Geometric's, with one state dict, in results and gradients."""

import itertools
import random

import pytest
import torch
from torch import nn

import sparseloom as sl
from support import pytorch_geometric

AGGREGATIONS = ["add", "mean", "max", "min"]
YES_NO = [True, False]
ATTENTION = {"heads": [1, 3], "concat": YES_NO, "bias": YES_NO, "edge_dim": [None, 1, 4]}
GAT = ATTENTION | {
    "negative_slope": [0.2, 0.7],
    "add_self_loops": YES_NO,
    "residual": YES_NO,
    "fill_value": ["mean", "add", "max", "min", "mul", 0.5, torch.tensor([2.0])],
    "aggr": ["add", "add", "mean", "max"],
}
ARGUMENTS = {
    "GCNConv": {
        "improved": YES_NO,
        "cached": YES_NO,
        "add_self_loops": [None, False],
        "normalize": YES_NO,
        "bias": YES_NO,
        "aggr": AGGREGATIONS,
    },
    "SAGEConv": {
        "aggr": [*AGGREGATIONS, "sum", ["mean", "max"]],
        "normalize": YES_NO,
        "root_weight": YES_NO,
        "project": YES_NO,
        "bias": YES_NO,
    },
    "GATConv": GAT,
    "GATv2Conv": GAT | {"share_weights": YES_NO},
    "TransformerConv": ATTENTION | {"beta": YES_NO, "root_weight": YES_NO, "aggr": GAT["aggr"]},
    "GINEConv": {"eps": [0, 0.3], "train_eps": YES_NO, "edge_dim": [None, 4], "aggr": AGGREGATIONS},
}
HAVE_ATTENTION = ["GATConv", "GATv2Conv", "TransformerConv"]
every_layer = pytest.mark.parametrize("name", ARGUMENTS)


def multigraph(sources, targets, edges):
    """With repeated edges and loops, in no order. The last source and target are alone."""
    drawn = torch.stack([torch.randint(count - 1, (edges,)) for count in (sources, targets)])
    return torch.cat([drawn, drawn[:, : edges // 4]], 1)


def make(library, name, channels, options, out=3):
    if name == "GINEConv":
        return library.GINEConv(nn.Sequential(nn.Linear(channels, out), nn.Tanh()), **options)
    return getattr(library, name)(channels, out, **options)


def both_layers(name, channels, options, device, out=3):
    theirs = make(pytorch_geometric().nn, name, channels, options, out).double()
    for parameter in theirs.parameters():
        nn.init.uniform_(parameter, -1, 1)
    ours = make(sl.nn, name, channels, options, out).double()
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    assert list(ours.state_dict()) == list(theirs.state_dict())
    return ours.to(device), theirs


def features(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def edge_inputs(name, options, edge_index, width):
    edges = edge_index.size(1)
    if name == "GCNConv":
        return [(features(edges).detach().abs() + 0.1).requires_grad_()]
    if name == "GINEConv":
        return [features(edges, options.get("edge_dim") or width)]
    edge_dim = options.get("edge_dim")
    if edge_dim == 1 and name != "TransformerConv":
        return [features(edges)]
    return [] if edge_dim is None else [features(edges, edge_dim)]


def assert_same(ours, theirs, device, *inputs, **keywords):
    def outcome(layer, to):
        given = torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.to(to), inputs)
        results = torch.utils._pytree.tree_leaves(layer(*given, **keywords))
        loss = sum(result.sin().sum() for result in results if result.is_floating_point())
        tensors = [t for t in torch.utils._pytree.tree_leaves(inputs) if torch.is_tensor(t)]
        leaves = [t for t in tensors if t.requires_grad] + list(layer.parameters())
        return results, torch.autograd.grad(loss, leaves, materialize_grads=True)

    torch.testing.assert_close(outcome(ours, device), outcome(theirs, "cpu"), check_device=False)


@every_layer
@pytest.mark.parametrize("seed", range(25))
def test_random_arguments_on_random_multigraphs(name, seed, device):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    options = {key: draw.choice(values) for key, values in ARGUMENTS[name].items()}
    nodes, width, out = draw.randint(2, 12), draw.choice([2, 5, 17]), draw.choice([3, 8, 20])
    edge_index = multigraph(nodes, nodes, draw.choice([1, 8, 40]))
    if name == "GCNConv":
        # Of a node's loops only the last counts, but PyTorch Geometric gives each its gradient.
        is_loop = edge_index[0] == edge_index[1]
        edge_index = torch.cat([edge_index[:, is_loop].unique(dim=1), edge_index[:, ~is_loop]], 1)
    edges = edge_inputs(name, options, edge_index, width)
    edges = [] if name == "GCNConv" and draw.random() < 0.5 else edges
    keywords = {"return_attention_weights": True} if name in HAVE_ATTENTION and seed % 2 else {}
    layers = both_layers(name, width, options, device, out)
    assert_same(*layers, device, features(nodes, width), edge_index, *edges, **keywords)


@pytest.mark.parametrize("name", [name for name in ARGUMENTS if name != "GCNConv"])
@pytest.mark.parametrize(("sources", "targets"), [(9, 4), (4, 9)])
def test_bipartite_graphs(name, sources, targets, device):
    options = {} if name == "SAGEConv" else {"edge_dim": 4}
    widths = (5, 5) if name == "GINEConv" else (5, 2)
    layers = both_layers(name, 5 if name == "GINEConv" else widths, options, device)
    # PyTorch Geometric's mean of a loop's features needs every target to have a loop.
    edge_index = multigraph(sources, min(sources, targets) if "GAT" in name else targets, 20)
    edges = edge_inputs(name, options, edge_index, 5)
    x = features(sources, widths[0]), features(targets, widths[1])
    assert_same(*layers, device, x, edge_index, *edges)
    if name in ("SAGEConv", "GATConv", "GINEConv"):
        assert_same(*layers, device, (x[0], None), edge_index, *edges, size=(sources, targets))


@every_layer
def test_a_graph_without_edges(name, device):
    edge_index = torch.zeros(2, 0, dtype=torch.int64)
    edges = edge_inputs(name, {}, edge_index, 4)
    assert_same(*both_layers(name, 4, {}, device), device, features(3, 4), edge_index, *edges)


@pytest.mark.parametrize(
    ("name", "options"),
    [("GCNConv", {}), ("SAGEConv", {}), ("GINEConv", {}), ("GINEConv", {"edge_dim": 4})],
)
def test_a_batch_of_signals_on_one_graph(name, options, device):
    edge_index = multigraph(6, 6, 12)
    edges = edge_inputs(name, options, edge_index, 5) if name == "GINEConv" else []
    layers = both_layers(name, 5, options, device)
    assert_same(*layers, device, features(2, 6, 5), edge_index, *edges)


def test_the_last_of_a_nodes_loops_gives_its_weight(device):
    edge_index = torch.tensor([[0, 1, 0, 0], [0, 0, 0, 1]])
    weights = torch.tensor([5, 2, 3, 0.5], dtype=torch.float64)
    assert_same(*both_layers("GCNConv", 2, {}, device), device, features(2, 2), edge_index, weights)


def test_edge_features_past_one_part_of_the_backward(device):
    edge_index = multigraph(50, 50, 1200)
    layers = both_layers("GINEConv", 130, {"edge_dim": 4}, device)
    assert_same(*layers, device, features(50, 130), edge_index, features(1500, 4))


@every_layer
def test_fresh_parameters_are_drawn_alike(name):
    options = {} if name in ("GCNConv", "SAGEConv") else {"edge_dim": 50}
    options |= {"heads": 4} if name in HAVE_ATTENTION else {}
    ours, theirs = (make(lib, name, 200, options, 300) for lib in (sl.nn, pytorch_geometric().nn))
    for _ in range(2):
        for key, expected in theirs.state_dict().items():
            found = ours.state_dict()[key].abs().max().item()
            assert found == pytest.approx(expected.abs().max().item(), rel=0.05), key
        for parameter in ours.parameters():
            nn.init.constant_(parameter, 7)
        ours.reset_parameters()
    assert repr(ours) == repr(theirs)


@pytest.mark.parametrize("name", [name for name in ARGUMENTS if name != "GINEConv"])
def test_widths_from_the_first_input(name):
    options = {"edge_dim": -1} if name in HAVE_ATTENTION else {}
    ours, theirs = (make(lib, name, -1, options, 300) for lib in (sl.nn, pytorch_geometric().nn))
    inputs = torch.randn(5, 400), multigraph(5, 5, 8), *[torch.randn(10, 6)] * len(options)
    ours(*inputs), theirs(*inputs)
    for key, expected in theirs.state_dict().items():
        assert ours.state_dict()[key].std() == pytest.approx(expected.std().item(), rel=0.2), key
    loaded = make(sl.nn, name, -1, options, 300)
    loaded.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(loaded(*inputs), theirs(*inputs))


def test_inside_pytorch_geometrics_own_containers():
    pyg = pytorch_geometric()
    graphs = [pyg.data.Data(torch.randn(n, 4), multigraph(n, n, 8)) for n in (3, 5, 4)]
    batch = pyg.data.Batch.from_data_list(graphs)
    conv = sl.nn.SAGEConv(4, 2)
    expected = torch.cat([conv(graph.x, graph.edge_index) for graph in graphs])
    model = pyg.nn.Sequential("x, edge_index", [(conv, "x, edge_index -> x")])
    typed = pyg.nn.HeteroConv({("a", "to", "a"): conv})
    for edges, call in itertools.product(
        [batch.edge_index, pyg.EdgeIndex(batch.edge_index)],
        [model, lambda x, edges: typed({"a": x}, {("a", "to", "a"): edges})["a"]],
    ):
        torch.testing.assert_close(call(batch.x, edges), expected)
