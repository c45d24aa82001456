"""A transformer block in which each token sees a window and a few random earlier tokens."""

import torch
from torch import Tensor, nn

import sparseloom as sl


class SparseTransformerBlock(nn.Module):
    """A pre-norm encoder layer. Its cost grows with the mask's entries, not with tokens squared."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.to_output = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, mask: sl.Pattern) -> Tensor:
        q, k, v = self.to_qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(-3)
        x = x + self.to_output(sl.attention(q, k, v, mask).flatten(-2))
        return x + self.feed_forward(x)


def causal_mask(tokens: int, window: int, random_others: int) -> sl.Pattern:
    query = torch.arange(tokens)[:, None]
    near = (query - torch.arange(window)).clamp(min=0)
    keys = torch.cat([near, (torch.rand(tokens, random_others) * query).long()], 1)
    indices = torch.stack([query.expand_as(keys), keys]).flatten(1)
    return sl.CSR.from_coo(indices, torch.ones(keys.numel()), (tokens, tokens)).pattern


def main() -> None:
    tokens = 4096
    mask = causal_mask(tokens, window=96, random_others=32)
    result = SparseTransformerBlock(width=64, heads=4)(torch.randn(tokens, 64), mask)
    result.square().mean().backward()
    print(f"{tuple(result.shape)} from {mask.nnz / tokens**2:.1%} of the pairs of tokens")


if __name__ == "__main__":
    main()
