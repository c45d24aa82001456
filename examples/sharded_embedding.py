"""Trains sharded tables: torchrun --nproc-per-node 2 examples/sharded_embedding.py FOLDER

FOLDER gets a checkpoint, from which a later run continues on any number of ranks.
"""

import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import sparseloom as sl

BATCH = 512
STEPS = 60


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        tables = {
            "users": sl.TableConfig(0, 16, name="users", dynamic=True),
            "items": sl.TableConfig(200_000, 16, name="items"),
            "hours": sl.TableConfig(24, 16, name="hours"),
        }
        self.emb = sl.Embedding(
            {name: sl.FeatureConfig(table) for name, table in tables.items()},
            sl.optim.Adagrad(learning_rate=0.5, initial_accumulator_value=1e-4),
            process_group=dist.group.WORLD,
        )
        self.head = nn.Linear(48, 1)

    def forward(self, activations: dict[str, Tensor]) -> Tensor:
        return self.head(torch.cat(list(activations.values()), 1)).squeeze(1)


def own_batch(step: int) -> tuple[dict[str, Tensor], Tensor]:
    """This rank's part of a made-up global batch, with its labels."""
    ids = torch.randint(1000, (BATCH, 3), generator=torch.Generator().manual_seed(step))
    user, item, hour = ids.tensor_split(dist.get_world_size())[dist.get_rank()].unbind(1)
    features = {"users": user * 10**12, "items": item * 200, "hours": hour % 24}
    return features, (user % 2 + item % 2 > 0).float()


def train(folder: Path) -> None:
    torch.manual_seed(0)
    model = Recommender()
    state: dict[str, Any] = {"model": model, "step": 0}
    if (folder / ".metadata").exists():
        dcp.load(state, checkpoint_id=folder)
    first = state["step"]

    wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batches = map(own_batch, range(first, first + STEPS))
    # The ids of the next batch travel while this one trains.
    for (_, labels), activations in model.emb.prefetch(batches, features=lambda batch: batch[0]):
        total = nn.functional.binary_cross_entropy_with_logits(
            wrapped(activations), labels, reduction="sum"
        )
        optimizer.zero_grad()
        # Gradients are averaged over the ranks, whose parts need not be equal.
        loss = total * dist.get_world_size() / BATCH
        loss.backward()
        optimizer.step()

    dcp.save({"model": model, "step": first + STEPS}, checkpoint_id=folder)
    total = total.detach()
    dist.all_reduce(total)
    if dist.get_rank() == 0:
        print(f"step {first + STEPS}: loss {total / BATCH:.5f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(Path(sys.argv[1]))  # Its model ends with it, and no longer holds the group.
    dist.destroy_process_group()
