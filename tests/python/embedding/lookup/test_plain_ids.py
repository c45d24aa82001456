"""Features without offsets, whose gradients a CPU sums by row during backward.

All numbers are small integers, so every order of summation gives the same bits.
"""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sparseloom as sl
from embedding_support import (
    assert_same_bits,
    bags_of_one,
    module_of,
    one_table,
    random_ids,
    snapshot,
    train_step,
)


def integers(*shape, device):
    return torch.randint(-3, 4, shape, device=device).float()


def sgd_on(weights, **table):
    table.setdefault("dtype", torch.float32)
    return one_table(weights.cpu(), sl.optim.SGD(1), weights.device, **table)


LAYOUTS = {
    "contiguous": torch.clone,
    "a slice of columns": lambda x: x.repeat(1, 3)[:, x.shape[1] : 2 * x.shape[1]],
    "transposed": lambda x: x.T.contiguous().T,
    "one row for all": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("enqueues", [False, True])
@given(
    rows=st.sampled_from([1, 63, 64, 65, 128, 1000, 30_000]),
    dim=st.integers(1, 35),
    count=st.integers(0, 300),
    pads=st.booleans(),
)
def test_a_step_equals_index_add(layout, enqueues, rows, dim, count, pads, device):
    weights = integers(rows, dim, device=device)
    emb = sgd_on(weights, padding_id=-1 if pads else None)
    ids = torch.randint(-pads, rows, (count,), device=device)
    ids[::5], ids[1::7] = rows - 1, -pads
    upstream = LAYOUTS[layout](integers(count, dim, device=device))

    reused = ids.clone()
    if enqueues:
        emb.enqueue({"x": reused})
        reused.zero_()
    found = (emb.dequeue() if enqueues else emb({"x": reused}))["x"]
    reused.resize_(0)
    assert torch.equal(found, weights[ids] * (ids >= 0)[:, None])
    found.backward(upstream)
    emb.apply_gradients()
    assert torch.equal(emb.table("t"), weights.index_add(0, ids[ids >= 0], -upstream[ids >= 0]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("form", [torch.clone, bags_of_one])
def test_every_remainder_of_a_vector(dtype, form, device):
    for dim in range(1, 34):
        weights, upstream = integers(9, dim, device=device), integers(20, dim, device=device)
        emb, ids = sgd_on(weights, dtype=dtype), torch.randint(9, (20,), device=device)
        assert torch.equal(emb({"x": form(ids)})["x"].float(), weights[ids])
        train_step(emb, form(ids), upstream)
        assert torch.equal(emb.table("t").float(), weights.index_add(0, ids, -upstream))


@pytest.mark.parametrize("count", [1, 2, 5])
def test_threads_share_features_of_every_size(count, threads, device):
    threads(count)
    sizes = {"a": 1, "b": 40_000, "c": 3000, "d": 0, "e": 9000, "f": 2}
    weights = {name: integers(200, 16, device=device) for name in sizes}
    tables = {n: sl.TableConfig(200, 16, name=n, initializer=weights[n].cpu()) for n in sizes}
    emb = sl.Embedding({n: sl.FeatureConfig(tables[n]) for n in sizes}, sl.optim.SGD(1)).to(device)
    ids = {name: torch.randint(200, (size,), device=device) for name, size in sizes.items()}
    upstream = {name: integers(size, 16, device=device) for name, size in sizes.items()}
    torch.autograd.backward(list(emb(ids).values()), list(upstream.values()))
    emb.apply_gradients()
    for name, before in weights.items():
        assert torch.equal(emb.table(name), before.index_add(0, ids[name], -upstream[name]))


@pytest.mark.parametrize("used", [["plain"], ["bagged"], ["plain", "bagged"]])
def test_an_enqueued_table_with_both_forms_of_feature(used, device):
    weights = integers(50, 4, device=device)
    feature = sl.FeatureConfig(sl.TableConfig(50, 4, name="t", initializer=weights.cpu()))
    emb = sl.Embedding({"plain": feature, "bagged": feature}, sl.optim.SGD(1)).to(device)
    ids = {name: torch.randint(50, (70,), device=device) for name in emb.features}
    emb.enqueue({"plain": ids["plain"], "bagged": bags_of_one(ids["bagged"])})
    found = emb.dequeue()
    sum(found[name].sum() for name in used).backward()
    emb.apply_gradients()
    counts = torch.cat([ids[name] for name in used]).bincount(minlength=50)
    assert torch.equal(emb.table("t"), weights - counts[:, None])


@pytest.mark.parametrize(
    "terms", [[torch.nan, 1], [torch.inf, -torch.inf], [3e38, 3e38], [1, -torch.inf]]
)
def test_a_sum_that_is_not_finite_refuses_the_step(terms):
    emb = sgd_on(torch.ones(3, 1))
    before = snapshot(emb)
    emb({"x": torch.tensor([0, 2, 2])})["x"].backward(torch.tensor([1, *terms])[:, None])
    with pytest.raises(RuntimeError, match="finite"):
        emb.apply_gradients()
    assert_same_bits(emb, before)


def test_a_huge_sum_that_is_finite_is_taken(device):
    emb = sgd_on(torch.zeros(1, 1, device=device))
    train_step(emb, [0] * 4096, 2.0**106)
    assert emb.table("t").item() == -(2.0**118)


def test_the_gradient_of_padding_is_never_read(device):
    emb = module_of(sl.TableConfig(3, 1, name="t", padding_id=0), sl.optim.SGD(1), device)
    before = emb.table("t").clone()
    train_step(emb, [0, 0], torch.nan)
    assert torch.equal(emb.table("t"), before)


@pytest.mark.parametrize("capacity", [None, 25])
@pytest.mark.parametrize("admit_after", [1, 3])
def test_a_dynamic_table_admits_and_evicts_as_it_does_for_bags(admit_after, capacity, device):
    def trained(form):
        torch.manual_seed(0)
        options = {"admit_after": admit_after, "capacity": capacity, "padding_id": 0}
        table = sl.TableConfig(4, 5, name="t", dynamic=True, **options)
        emb = module_of(table, sl.optim.Adagrad(1), device)
        for step in range(30):
            # Some batches have only known ids, and some are too short to be summed early.
            count = [40, 1, 12][step % 3]
            ids = random_ids(5 if step % 4 == 3 else 2000, count, device) * 2**40
            found = emb({"x": form(ids)})["x"]
            ids.zero_()
            found.backward(integers(count, 5, device=device))
            emb.apply_gradients()
        return emb

    assert_same_bits(trained(torch.flatten), trained(bags_of_one).state_dict())


def test_a_row_that_is_evicted_before_its_update_keeps_to_its_new_id(device):
    zeros = sl.Initializer("constant")
    options = {"dynamic": True, "capacity": 2, "admit_after": 2, "initializer": zeros}
    emb = module_of(sl.TableConfig(2, 1, name="t", **options), sl.optim.SGD(1), device)
    train_step(emb, [10, 10, 11, 11])
    outdated = emb({"x": torch.tensor([10, 11])})["x"]
    train_step(emb, [20, 20, 21, 21])
    outdated.sum().backward()
    emb.apply_gradients()
    assert sorted(emb.table_ids("t").tolist()) == [20, 21]
    assert emb.table("t").tolist() == [[-2], [-2]]


@pytest.mark.parametrize("form", [torch.flatten, bags_of_one])
def test_an_evicted_id_keeps_the_sightings_of_its_lookup(form, device):
    table = sl.TableConfig(1, 1, name="t", dynamic=True, capacity=1, admit_after=2)
    emb = module_of(table, sl.optim.SGD(1), device)
    train_step(emb, [10, 10])
    outdated = emb({"x": form(torch.tensor([10, 10]))})["x"]
    train_step(emb, [20, 20])
    outdated.sum().backward()
    emb.apply_gradients()
    assert emb.table_ids("t").tolist() == [10]


@pytest.mark.parametrize("passes", [15, 16])
def test_an_id_that_waits_for_a_row_keeps_its_sightings(passes, device):
    table = sl.TableConfig(1, 1, name="t", dynamic=True, capacity=1, admit_after=3)
    emb = module_of(table, sl.optim.SGD(1), device)
    train_step(emb, [1, 1, 1])
    for _ in range(passes):
        emb({"x": torch.tensor([1, 2])})["x"].sum().backward()
    emb.apply_gradients()
    train_step(emb, [2])
    assert emb.table_ids("t").tolist() == [2]


@pytest.mark.parametrize("form", [torch.flatten, bags_of_one])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("features", "passes", "repeats"), [(1, 1, 4), (1, 2, 1), (1, 16, 1), (1, 40, 2), (8, 1, 1)]
)
def test_finite_terms_whose_sum_overflows_refuse_the_step(
    features, passes, repeats, dynamic, form, device
):
    table = sl.TableConfig(2, 1, name="t", dynamic=dynamic)
    names = [f"f{i}" for i in range(features)]
    emb = sl.Embedding({name: sl.FeatureConfig(table) for name in names}, sl.optim.SGD(1))
    before = snapshot(emb.to(device))
    term = 1.01 * torch.finfo(torch.float32).max / (features * passes * repeats)
    for _ in range(passes):
        found = list(emb(dict.fromkeys(names, form(torch.ones(repeats).long()))).values())
        torch.autograd.backward(found, [torch.full_like(each, term) for each in found])
    assert emb.variable.grad.isinf()  # This is what GradScaler sees.
    with pytest.raises(RuntimeError, match="finite"):
        emb.apply_gradients()
        sl.check()
    assert_same_bits(emb, before)
