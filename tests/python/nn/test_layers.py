"""What the layers keep, refuse and work under."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

import sparseloom as sl

NODES, EDGES = 7, 30
LAYERS = {
    "gcn": lambda width: sl.nn.GCNConv(width, width),
    "sage": lambda width: sl.nn.SAGEConv(width, width, "max"),
    "gat": lambda width: sl.nn.GATConv(width, width // 2, 2, edge_dim=3),
    "gatv2": lambda width: sl.nn.GATv2Conv(width, width // 2, 2, edge_dim=3),
    "transformer": lambda width: sl.nn.TransformerConv(width, width // 2, 2, edge_dim=3),
    "gine": lambda width: sl.nn.GINEConv(nn.Linear(width, width), edge_dim=3),
}


def problem(name, device, nodes=NODES, edges=EDGES, width=4):
    per_edge = {"gcn": [torch.rand(edges)], "sage": []}.get(name, [torch.randn(edges, 3)])
    inputs = torch.randn(nodes, width), torch.randint(nodes, (2, edges)), *per_edge
    return LAYERS[name](width).to(device), *(tensor.to(device) for tensor in inputs)


@pytest.fixture(params=LAYERS)
def name(request):
    return request.param


def with_gradients(function, layer, *inputs):
    out = function(*inputs)
    return out, torch.autograd.grad(out.float().square().sum(), list(layer.parameters()))


def test_a_matrix_stands_in_for_its_edge_index(name, device):
    layer, x, edge_index, *rest = problem(name, device)
    A, expected = sl.CSR.from_edge_index(edge_index, NODES), layer(x, edge_index, *rest)
    for graph in (A, A.pattern, A.T.T, pickle.loads(pickle.dumps(A)), A.to("cpu").to(device)):
        torch.testing.assert_close(layer(x, graph, *rest), expected)


def test_a_matrix_gives_gcn_its_weights(device):
    layer, x, edge_index, weights = problem("gcn", device)
    A = sl.CSR.from_edge_index(edge_index, NODES, weights)
    torch.testing.assert_close(layer(x, A), layer(x, edge_index, weights))


def test_a_graph_is_known_by_its_contents(name, device):
    layer, x, edge_index, *rest = problem(name, device)
    other = copy.deepcopy(layer)
    before = layer(x, edge_index, *rest)
    other(x, edge_index.clone(), *rest)
    assert other._graph is layer._graph
    edge_index.data[1] = edge_index.data[1].flip(0)  # which no version counter sees
    expected = layer(x, sl.CSR.from_edge_index(edge_index, NODES), *rest)
    assert not torch.allclose(before, expected)
    torch.testing.assert_close(layer(x, edge_index, *rest), expected)
    assert len(layer(torch.cat([x, x]), edge_index, *rest)) == 2 * NODES


def test_a_graph_is_neither_saved_nor_kept_after_its_layers():
    layer, *inputs = problem("sage", "cpu")
    layer(*inputs)
    assert pickle.loads(pickle.dumps(layer))._graph is None
    pattern = weakref.ref(layer._graph.pattern)
    del layer
    gc.collect()
    assert pattern() is None


def test_a_graph_from_inference_mode_serves_training(name, device):
    layer, *inputs = problem(name, device)
    with torch.inference_mode():
        layer(*inputs)
    found = with_gradients(layer, layer, *inputs)
    inputs[1] = sl.CSR.from_edge_index(inputs[1], NODES)
    torch.testing.assert_close(found, with_gradients(layer, layer, *inputs))


def test_nothing_holds_a_vector_for_each_edge(name):
    edges, width = 200_000, 256
    layer, *inputs = problem(name, "cpu", 100, edges, width)
    with torch.profiler.profile(profile_memory=True) as profile:
        layer(*inputs).sum().backward()
    largest = max(event.nbytes() for event in profile.profiler.kineto_results.events())
    assert edges < largest < edges * width * 4 / 16


@pytest.mark.parametrize("as_matrix", [False, True])
def test_layers_compile_whole(name, as_matrix, device):
    torch.compiler.reset()
    layer, x, edge_index, *rest = problem(name, device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for edges in (edge_index, edge_index.flip(0) // 2):
        inputs = x, sl.CSR.from_edge_index(edges, NODES) if as_matrix else edges, *rest
        torch.testing.assert_close(
            with_gradients(compiled, layer, *inputs), with_gradients(layer, layer, *inputs)
        )


def test_torch_func_leaves_nothing_behind(name, device):
    layer, x, *rest = problem(name, device)
    found = torch.vmap(torch.func.grad(lambda x: layer(x, *rest).sum()))(torch.stack([x, -x]))
    assert layer._graph is None
    layer(x.requires_grad_(), *rest).sum().backward()
    torch.testing.assert_close(found[0], x.grad)


def test_lower_precisions(name, device):
    layer, *inputs = problem(name, device)
    expected = layer(*inputs)
    with torch.autocast(device.type, torch.bfloat16):
        mixed, _ = with_gradients(layer, layer, *inputs)
    halves = [tensor.half() if tensor.is_floating_point() else tensor for tensor in inputs]
    half, _ = with_gradients(layer.half(), layer, *halves)
    assert half.dtype == torch.float16
    for found in (mixed, half):
        torch.testing.assert_close(found.float(), expected, atol=0.1, rtol=0.05)


@pytest.mark.parametrize("kind", [sl.nn.GATConv, sl.nn.GATv2Conv, sl.nn.TransformerConv])
def test_dropout_thins_the_weights_in_training_alone(kind):
    layer, x = kind(4, 2, dropout=0.5), torch.randn(3, 4)
    edge_index = torch.randint(3, (2, 30_000))
    expected = layer.eval()(x, edge_index)
    assert torch.equal(layer(x, edge_index), expected)
    found = layer.train()(x, edge_index)
    assert not torch.equal(found, expected)
    torch.testing.assert_close(found, expected, atol=0.1, rtol=0.1)


def test_a_hook_on_a_map_still_counts():
    layer = sl.nn.SAGEConv(8, 2)
    nn.utils.spectral_norm(layer.lin_l)
    layer(torch.randn(3, 8), EDGE_INDEX).square().sum().backward()
    assert layer.lin_l.weight_orig.grad.any()


@pytest.mark.parametrize("kind", [sl.nn.GCNConv, sl.nn.SAGEConv])
def test_a_lazy_layer_resets_after_a_load(kind):
    layer, state = kind(-1, 4), kind(3, 4).state_dict()
    layer.load_state_dict(state)
    layer.reset_parameters()
    assert not any(torch.equal(layer.state_dict()[k], state[k]) for k in state if "weight" in k)


X, EDGE_INDEX = torch.zeros(3, 2), torch.tensor([[0, 1], [1, 2]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sl.nn.SAGEConv(2, 2, aggr="lstm"), "aggr must be one of .* but is 'lstm'"),
        (lambda: sl.nn.GCNConv(2, 2, flow="target_to_source"), "flow must be"),
        (lambda: sl.nn.GCNConv(2, 2, decomposed_layers=2), "decomposed_layers"),
        (lambda: sl.nn.GCNConv(2, 2, add_self_loops=True, normalize=False), "needs normalize"),
        (lambda: sl.nn.GATConv(2, 2, fill_value="median"), "fill_value must be"),
        (lambda: sl.nn.GCNConv(2, 2)((X, X), EDGE_INDEX), "bipartite"),
        (lambda: sl.nn.GCNConv(2, 2)(X, EDGE_INDEX, X[:, 0]), "each of the 2 edges"),
        (lambda: sl.nn.GCNConv(2, 2)(X[:2], EDGE_INDEX), r"edge_index must be in the range \[0, 2"),
        (lambda: sl.nn.GCNConv(2, 2)(X, sl.CSR.eye(4)), "a row for each target"),
        (lambda: sl.nn.GCNConv(2, 2)(X, torch.eye(3).to_sparse()), "from_torch"),
        (lambda: sl.nn.GCNConv(2, 2)(X, sl.CSR.eye(3), X[:, 0]), "no order of edges"),
        (lambda: sl.nn.GINEConv(nn.Identity())(X, sl.CSR.eye(3), X), "no order of edges"),
        (lambda: sl.nn.SAGEConv(2, 2)(X, EDGE_INDEX, size=(3, 4)), "size is"),
        (
            lambda: sl.nn.GATv2Conv(2, 2)(X, EDGE_INDEX, X[:2]),
            "needs the layer to have an edge_dim",
        ),
        (lambda: sl.nn.GATv2Conv(2, 2, edge_dim=2)(X, EDGE_INDEX, X), "each of the 2 edges"),
        (lambda: sl.nn.TransformerConv(2, 2, edge_dim=2)(X, EDGE_INDEX), "must be given"),
        (lambda: sl.nn.GINEConv(nn.Identity())(X, EDGE_INDEX, X[:2, :1]), "without edge_dim"),
    ],
)
def test_refusals_name_the_argument(call, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        call()


def test_the_layers_need_no_pytorch_geometric():
    script = "import sys, sparseloom.nn; assert 'torch_geometric' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
