"""A graph attention layer (Veličković et al. 2018), trained to tell two communities apart."""

import torch
from torch import Tensor, nn

import sparseloom as sl


class GATLayer(nn.Module):
    """Computes what PyTorch Geometric's ``GATConv`` does, on a graph that has its self-loops."""

    def __init__(self, inputs: int, dim: int, heads: int) -> None:
        super().__init__()
        self.project = nn.Linear(inputs, heads * dim, bias=False)
        self.as_target = nn.Parameter(torch.randn(heads, dim) * dim**-0.5)
        self.as_source = nn.Parameter(torch.randn(heads, dim) * dim**-0.5)

    def forward(self, graph: sl.CSR, x: Tensor) -> Tensor:
        h = self.project(x).unflatten(1, self.as_target.shape)  # [nodes, heads, dim]
        scores = sl.edge_scores(graph, (h * self.as_target).sum(-1), (h * self.as_source).sum(-1))
        weights = sl.softmax(scores.with_values(nn.functional.leaky_relu(scores.values, 0.2)))
        return (weights @ h).flatten(1)


def main() -> float:
    torch.manual_seed(0)
    nodes = 400
    labels = torch.randint(2, (nodes,))
    link_probability = torch.where(labels[:, None] == labels, 0.05, 0.005)
    edge_index = torch.bernoulli(link_probability).nonzero().T
    graph = sl.CSR.from_edge_index(edge_index, nodes) + sl.CSR.eye(nodes)
    features = torch.randn(nodes, 8) + 0.5 * labels[:, None]
    train, test = torch.arange(nodes).chunk(2)

    layer, classify = GATLayer(8, dim=4, heads=2), nn.Linear(8, 2)
    optimizer = torch.optim.Adam([*layer.parameters(), *classify.parameters()], lr=0.02)
    for _ in range(100):
        optimizer.zero_grad()
        logits = classify(layer(graph, features))
        nn.functional.cross_entropy(logits[train], labels[train]).backward()
        optimizer.step()
    accuracy = (logits[test].argmax(1) == labels[test]).float().mean().item()
    print(f"accuracy on held-out nodes: {accuracy:.2f}")
    return accuracy


if __name__ == "__main__":
    main()
