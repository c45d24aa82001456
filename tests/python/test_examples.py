"""The examples against their twins in PyTorch Geometric and dense torch."""

import re
import runpy

import pytest
import torch

import sparseloom as sl
from support import ROOT, pytorch_geometric


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def assert_same_with_gradient(ours, theirs, x):
    torch.testing.assert_close(ours, theirs)
    gradients = [torch.autograd.grad(result.square().sum(), x) for result in (ours, theirs)]
    torch.testing.assert_close(*gradients)


def test_gat_layer_matches_pytorch_geometric(device):
    layer = example("gat_layer")["GATLayer"](5, dim=4, heads=3).to(device, torch.float64)
    twin = pytorch_geometric().nn.GATConv(5, 4, heads=3, bias=False).to(device, torch.float64)
    weights = (layer.project.weight, layer.as_source[None], layer.as_target[None])
    twin.load_state_dict(dict(zip(("lin.weight", "att_src", "att_dst"), weights, strict=True)))
    edge_index = (torch.rand(20, 20, device=device) < 0.2).nonzero().T
    graph = sl.CSR.from_edge_index(edge_index, 20) + sl.CSR.eye(20, device=device)
    x = torch.randn(20, 5, dtype=torch.float64, device=device, requires_grad=True)
    assert_same_with_gradient(layer(graph, x), twin(x, edge_index), x)


def test_gat_example_learns():
    assert example("gat_layer")["main"]() > 0.9


def test_transformer_block_matches_dense_torch(device):
    module = example("masked_transformer")
    block = module["SparseTransformerBlock"](16, heads=2).to(device, torch.float64)
    twin = torch.nn.TransformerEncoderLayer(16, 2, 64, 0, norm_first=True).to(device, torch.float64)
    twin.self_attn.in_proj_weight, twin.self_attn.in_proj_bias = block.to_qkv[1].parameters()
    twin.self_attn.out_proj = block.to_output
    twin.linear1, twin.linear2 = block.feed_forward[1], block.feed_forward[3]
    mask = module["causal_mask"](50, window=4, random_others=3).to(device)
    hidden = torch.ones(50, 50, dtype=torch.bool, device=device)
    hidden[tuple(mask.indices())] = False
    x = torch.randn(50, 16, dtype=torch.float64, device=device, requires_grad=True)
    assert_same_with_gradient(block(x, mask), twin(x, hidden), x)


def test_transformer_example_runs(capsys):
    example("masked_transformer")["main"]()
    assert capsys.readouterr().out.startswith("(4096, 64) from 3.")


@pytest.mark.slow
def test_the_demo_beats_its_baseline(capfd):
    example("demo/run")["main"]()
    ours, trivial = re.search(r"^auc +(\S+) +(\S+)$", capfd.readouterr().out, re.M).groups()
    assert float(ours) > float(trivial) + 0.15
