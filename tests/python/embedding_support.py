"""Small modules, random batches and float64 references for the embedding tests."""

import torch

import sparseloom as sl

TABLE = [[1, 2], [3, 4], [5, 6], [7, 8]]

OPTIMIZERS = [
    sl.optim.SGD(0.1),
    sl.optim.Adagrad(0.1),
    sl.optim.RowwiseAdagrad(0.1),
    sl.optim.AdagradMomentum(0.1, momentum=0.5, beta2=0.9),
    sl.optim.Adam(0.1),
    sl.optim.Adam(0.1, lazy_adam=False, bias_correction=False),
    sl.optim.FTRL(0.1, l1_regularization_strength=0.01),
]


def one_table(weights=TABLE, optimizer=None, device="cpu", feature=None, **table):
    """A module whose feature "x" reads the table "t", which is float64 unless told otherwise."""
    weights = torch.as_tensor(weights, dtype=torch.float64)
    table.setdefault("dtype", torch.float64)
    config = sl.TableConfig(*weights.shape, name="t", initializer=weights, **table)
    return module_of(config, optimizer, device, **feature or {})


def one_weight(rate=1.0, device="cpu", **table):
    """One weight of 0, under SGD."""
    return one_table([[0]], sl.optim.SGD(rate), device, **table)


def module_of(table, optimizer=None, device="cpu", **feature):
    return sl.Embedding({"x": sl.FeatureConfig(table, **feature)}, optimizer).to(device)


def random_bags(rows, batch=12, device="cpu", weighted=False, longest=6):
    """Some bags are empty, and low ids are far more frequent than high ones."""
    offsets = torch.cat([torch.tensor([0]), torch.randint(longest + 1, (batch,)).cumsum(0)])
    ids = (torch.rand(int(offsets[-1])) ** 3 * rows).long()
    weights = torch.rand(len(ids), dtype=torch.float64) + 0.5 if weighted else None
    return sl.Bags(ids, offsets, weights).to(device)


def random_ids(rows, batch=12, device="cpu"):
    """One id for each example, skewed like those of `random_bags`."""
    return (torch.rand(batch, device=device) ** 3 * rows).long()


def bags_of_one(ids):
    """The same lookup as of plain ids, by the kernels for bags."""
    return sl.Bags(ids, torch.arange(len(ids) + 1, device=ids.device))


def backward(emb, inputs, upstream=1.0):
    if isinstance(inputs, list):
        inputs = torch.tensor(inputs)
    (emb({"x": inputs})["x"] * upstream).sum().backward()


def train_step(emb, inputs, upstream=1.0):
    backward(emb, inputs, upstream)
    emb.apply_gradients()


def pooled(table, bags, combiner):
    """The definition of a lookup, as a product with a dense matrix."""
    count = len(bags.ids)
    weights = table.new_ones(count) if bags.weights is None else bags.weights.to(table)
    positions = torch.arange(count, device=table.device)
    member = (bags.offsets[:-1, None] <= positions) & (positions < bags.offsets[1:, None])
    matrix = member * weights
    divisor = {
        "sum": matrix.new_ones(len(matrix)),
        "mean": matrix.sum(1),
        "sqrtn": matrix.norm(dim=1),
    }[combiner][:, None]
    return (matrix @ table[bags.ids]) / divisor.masked_fill(divisor == 0, torch.inf)


def assert_equals(actual, expected, **tolerances):
    expected = torch.as_tensor(expected, dtype=actual.dtype, device=actual.device)
    torch.testing.assert_close(actual, expected, **tolerances)


def snapshot(emb):
    return {key: value.clone() for key, value in emb.state_dict().items()}


def assert_same_bits(emb, state):
    torch.testing.assert_close(dict(emb.state_dict()), dict(state), rtol=0, atol=0)
