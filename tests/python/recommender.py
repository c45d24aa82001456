"""One small recommender, with torch's table or with ours, for the frameworks to train."""

import torch
from torch import nn

import sparseloom as sl

ITEMS, DIM, RATE, MAX_NORM = 30, 4, 0.3, 0.05
ADAGRAD = {"lr": RATE, "initial_accumulator_value": 0.1, "eps": 0}


class Recommender(nn.Module):
    """Scores an item against a weighted bag of the items that came before."""

    def __init__(self, is_ours, seed=0, process_group=None, **table):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        start = torch.randn(ITEMS + 1, DIM, generator=generator, device="cpu")
        self.head = nn.Linear(DIM, 1, bias=False)
        self.head.weight.data = start[-1:].clone().to(self.head.weight.device)
        if is_ours:
            table.setdefault("initializer", start[:-1])
            items = sl.TableConfig(ITEMS, DIM, combiner="sum", name="items", **table)
            features = {name: sl.FeatureConfig(items) for name in ("item", "seen")}
            optimizer = sl.optim.Adagrad(RATE)
            self.emb = sl.Embedding(
                features, optimizer, process_group=process_group, print_plan=False
            )
        else:
            self.emb = nn.Embedding(ITEMS, DIM, _weight=start[:-1].clone())

    def forward(self, item, seen, labels):
        if isinstance(self.emb, sl.Embedding):
            item, taste = self.emb({"item": item, "seen": seen}).values()
        else:
            item = self.emb(item)
            bags = seen.ids, self.emb.weight, seen.offsets[:-1]
            taste = nn.functional.embedding_bag(*bags, mode="sum", per_sample_weights=seen.weights)
        logits = self.head(item * taste).squeeze(1)
        return nn.functional.binary_cross_entropy_with_logits(logits.to(labels.dtype), labels)

    @property
    def table(self):
        is_ours = isinstance(self.emb, sl.Embedding)
        return self.emb.table("items") if is_ours else self.emb.weight.detach()


def optimizer_for(model):
    return torch.optim.Adagrad(model.parameters(), **ADAGRAD)


def one_cycle(optimizer, steps):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, steps + 1, cycle_momentum=False)


def examples(count=48):
    generator = torch.Generator().manual_seed(1)
    rows = torch.randint(ITEMS, (count, 5), generator=generator).tolist()
    return [
        {"item": item, "seen": seen[: item % 4 + 1], "labels": item % 2} for item, *seen in rows
    ]


def collate(rows):
    ids = [row["seen"] for row in rows]
    bags = sl.Bags.from_lists(ids)
    return {
        "item": torch.tensor([row["item"] for row in rows]),
        "seen": sl.Bags(bags.ids, bags.offsets, 1 / (1 + bags.ids % 3).float()),
        "labels": torch.tensor([row["labels"] for row in rows]).float(),
    }


def loader():
    return torch.utils.data.DataLoader(examples(), batch_size=4, collate_fn=collate)


def assert_same_model(ours, theirs, tolerance=1e-5):
    assert (theirs.table - Recommender(False).table).abs().max() > 100 * tolerance
    for found, expected in (ours.table, theirs.table), (ours.head.weight, theirs.head.weight):
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def sparse_batch():
    return {"bags": collate(examples(3))["seen"], "graph": sl.CSR.eye(3)}


def assert_on_meta(batch):
    """The meta device stands in for a GPU."""
    bags, graph = batch["bags"], batch["graph"]
    tensors = bags.ids, bags.offsets, bags.weights, graph.crow, graph.col, graph.values
    assert all(tensor.is_meta for tensor in tensors)
