"""`to_torch` gives the module's own results: as it is, exported, and in ONNX Runtime."""

import subprocess
import sys
from dataclasses import replace

import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import sparseloom as sl
from embedding_support import TABLE, assert_equals, one_table, random_bags, train_step

ROWS = 11
EXTREMES = torch.tensor([-(2**63), 2**63 - 1, -1, 0, 2**53 + 1, -(2**31), 2**31])
KINDS = {
    "plain": {},
    "frozen": {"frozen": True},
    "host": {"on_host": True},
    "hashed": {"hashed": True},
    "dynamic": {"dynamic": True},
    "evicting": {"dynamic": True, "capacity": 3},
}


def features_of(table):
    return {
        **{name: sl.FeatureConfig(table) for name in ("ids", "bags", "weighted")},
        "rows": sl.FeatureConfig(table, rows_are_bags=True),
        "sequence": sl.FeatureConfig(table, max_sequence_length=3),
        "unpooled": sl.FeatureConfig(table, pooled=False),
    }


def as_tensors(batch):
    def plain(bags):
        return (bags.ids, bags.offsets) + (() if bags.weights is None else (bags.weights,))

    return {name: x if torch.is_tensor(x) else plain(x) for name, x in batch.items()}


@pytest.mark.parametrize("kind", KINDS)
@given(
    combiner=st.sampled_from(["sum", "mean", "sqrtn"]),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16]),
    padding_id=st.sampled_from([None, 0, 3, -1, 2**40]),
    shape=st.lists(st.integers(0, 3), min_size=1, max_size=2),
    longest=st.integers(0, 6),
    index_dtype=st.sampled_from([torch.int32, torch.int64]),
    seed=st.integers(0, 1000),
)
def test_same_results(device, kind, combiner, dtype, padding_id, shape, longest, index_dtype, seed):
    torch.manual_seed(seed)
    settings = {"combiner": combiner, "dtype": dtype, "padding_id": padding_id, **KINDS[kind]}
    emb = sl.Embedding(features_of(sl.TableConfig(ROWS, 3, name="t", **settings))).to(device)
    if emb.tables["t"].dynamic:
        emb({"ids": torch.randint(ROWS, (seed % 9,))})["ids"].sum().backward()
        emb.apply_gradients()
    emb.table("t").normal_()  # Also the padding row, which must still read as zeros.

    def padded(ids):
        if padding_id is not None and padding_id <= torch.iinfo(index_dtype).max:
            ids = ids.masked_fill(torch.rand(ids.shape) < 0.3, padding_id)
        return ids.to(device, index_dtype)

    def bags(weighted=False):
        made = random_bags(ROWS, torch.Size(shape).numel(), weighted=weighted, longest=longest)
        return sl.Bags(padded(made.ids), made.offsets.to(index_dtype), made.weights, shape)

    batch = {
        **{name: bags(name == "weighted") for name in ("unpooled", "sequence", "weighted", "bags")},
        "ids": padded(torch.randint(ROWS, shape[1:] * 3)),
        "rows": padded(torch.randint(ROWS, (shape[0], longest))),
    }
    found, expected = emb.to_torch()(batch), emb(batch)
    assert_close(found, expected)
    assert list(found) == list(expected)


def test_every_form_of_bags():
    emb = one_table()
    bags = sl.Bags.from_lists([[1, 2], [], [3]], [[0.5, 2], [], [3]])
    plain, rows = emb.to_torch(), list(bags.ids.split([2, 0, 1]))
    matrix = torch.tensor([[0, 2, 1, 0], [0, 0, 0, 0], [3, 0, 0, 1]])
    nested = [torch.nested.nested_tensor(rows, layout=x) for x in (torch.jagged, torch.strided)]
    for value in (*nested, matrix.to_sparse(), matrix.float().to_sparse_csr()):
        assert_close(plain({"x": value}), emb({"x": value}))
    whole = (bags.ids, bags.offsets, bags.weights, (1, 3))
    for parts in (whole[:2], whole[:3], list(whole[:3]), whole):
        assert_close(plain({"x": parts}), emb({"x": sl.Bags(*parts)}))
    assert plain({}) == {}


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_zero_divisors_and_the_gradients(combiner):
    emb = one_table(optimizer=sl.optim.SGD(1.0), combiner=combiner, padding_id=0)
    bags = sl.Bags.from_lists(
        [[1, 2], [3], [0, 1, 3], []], [[1, -1], [0], [float("nan"), 2, 3], []]
    )
    plain, results = emb.to_torch(), []
    for module in (plain, emb):
        weights = bags.weights.clone().requires_grad_()
        found = module({"x": replace(bags, weights=weights)})["x"]
        found.sum().backward()
        results.append((found, weights.grad))
    assert_close(*results)
    emb.apply_gradients()
    (weight,) = plain.parameters()
    assert_close(weight - weight.grad, emb.table("t"))


@pytest.mark.parametrize("kind", ["hashed", "dynamic"])
@pytest.mark.parametrize("rows", [1, 2, 7, 64, 1000])
def test_any_64_bit_id(kind, rows):
    emb = sl.Embedding({"x": sl.FeatureConfig(sl.TableConfig(rows, 2, **KINDS[kind]))})
    ids = torch.cat([EXTREMES, torch.randint(-(2**63), 2**63 - 1, (2000,))])
    for seen in (0, rows):
        train_step(emb, ids[:seen])
        assert_close(emb.to_torch()({"x": ids}), emb({"x": ids}), rtol=0, atol=0)


@pytest.mark.parametrize("is_mapped", [False, True])
def test_it_is_a_copy(tmp_path, is_mapped):
    emb = one_table(path=tmp_path / "table" if is_mapped else None)
    plain = emb.to_torch()
    train_step(emb, [0, 1])
    assert_equals(plain({"x": torch.arange(4)})["x"], TABLE)


def test_tables_stay_shared_narrow_and_frozen():
    shared = sl.TableConfig(5, 2, name="a.b", dtype=torch.bfloat16)
    other = sl.TableConfig(3, 2, name="training")
    emb = sl.Embedding({**features_of(shared), "other": sl.FeatureConfig(other)})
    emb.set_frozen("training")
    found = [(p.dtype, p.requires_grad) for p in emb.to_torch().parameters()]
    assert found == [(torch.bfloat16, True), (torch.float32, False)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_casting_before_or_after(device, dtype):
    emb, batch = one_table(), {"x": random_bags(4, weighted=True)}
    after = emb.to_torch().to(device, dtype)
    expected = emb.to(device, dtype)(batch)
    assert_close(emb.to_torch()(batch), expected)
    assert_close(after(batch), expected)


def test_a_table_without_rows_is_refused():
    with torch.device("meta"):
        emb = sl.Embedding(features_of(sl.TableConfig(5, 2, name="t")))
    with pytest.raises(ValueError, match='table "t" is on the meta device'):
        emb.to_torch()


IDS, OFFSETS = torch.tensor([1, 2]), torch.tensor([0, 2])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("ids", torch.tensor([0, ROWS]), f"position 1 has {ROWS}"),
        ("ids", torch.tensor([[0], [-1]]), "position 1 has -1"),
        ("sequence", sl.Bags.from_lists([[0, 1, 2, ROWS]]), f"position 3 has {ROWS}"),
        ("ids", IDS.float(), "int32 or int64"),
        ("ids", [1, 2], "must be a tensor or Bags"),
        ("unknown", IDS, "no feature"),
        ("sequence", IDS, "needs Bags"),
        ("sequence", sl.Bags(IDS, OFFSETS, IDS.float()), "takes no weights"),
        ("unpooled", sl.Bags(IDS, OFFSETS, IDS.float()), "takes no weights"),
        ("bags", sl.Bags(IDS, OFFSETS, torch.ones(1)), "shape of ids"),
        ("bags", sl.Bags(IDS, OFFSETS, shape=(-1,)), "shape must hold"),
        ("bags", sl.Bags(IDS[None], OFFSETS), "ids"),
        *(
            ("bags", sl.Bags(IDS, torch.tensor(offsets, dtype=torch.int64)), "offsets")
            for offsets in ([], [0, 1], [1, 2], [0, 3], [0, 2, 1, 2])
        ),
    ],
)
def test_it_refuses_what_the_module_refuses(name, value, message):
    emb = sl.Embedding(features_of(sl.TableConfig(ROWS, 2)))
    for module in (emb, emb.to_torch()):
        with pytest.raises((RuntimeError, ValueError, TypeError, IndexError), match=message) as e:
            module({name: value})
        assert f'"{name}"' in str(e.value)


def batch_of(size, longest):
    def bags(ids=None, weighted=False):
        made = random_bags(ROWS, size, weighted=weighted, longest=longest)
        return made if ids is None else replace(made, ids=ids[made.ids])

    wide = torch.cat([EXTREMES, torch.arange(1, 5) * -0x1234_5678_9ABC_DEF])
    return {
        "ids": torch.randint(ROWS, (size,), dtype=torch.int32),
        "bags": bags(),
        "weighted": bags(weighted=True),
        "rows": torch.randint(ROWS, (size, longest)),
        "sequence": bags(),
        "unpooled": bags(),
        "hashed": bags(wide.flip(0)),
        "dynamic": bags(wide),
    }


@pytest.fixture(scope="module")
def exported():
    """A module of every kind of feature, and its program."""
    torch.manual_seed(0)
    hashed = sl.TableConfig(1009, 2, hashed=True, combiner="sum", dtype=torch.bfloat16)
    dynamic = sl.TableConfig(0, 2, dynamic=True, dtype=torch.float64)
    emb = sl.Embedding(
        features_of(sl.TableConfig(ROWS, 3, padding_id=2))
        | {
            "weighted": sl.FeatureConfig(
                sl.TableConfig(ROWS, 4, combiner="sqrtn", dtype=torch.float16)
            ),
            "hashed": sl.FeatureConfig(hashed),
            "dynamic": sl.FeatureConfig(dynamic),
        }
    )
    emb({"dynamic": EXTREMES[[4, 0, 2, 6]]})["dynamic"].sum().backward()
    emb.apply_gradients()
    example = as_tensors(batch_of(5, 4))
    batch, any_size = torch.export.Dim("batch"), torch.export.Dim.DYNAMIC
    bags = ({0: any_size}, {0: batch + 1}, {0: any_size})
    sizes = {
        name: (batch, any_size)[: x.dim()] if torch.is_tensor(x) else bags[: len(x)]
        for name, x in example.items()
    }
    return emb.eval(), torch.export.export(emb.to_torch(), (example,), dynamic_shapes=(sizes,))


SIZES = [(9, 7), (2, 3), (1, 5), (1, 1), (3, 0), (0, 2), (500, 40)]


def test_a_saved_program_runs_without_sparseloom(exported, tmp_path):
    emb, program = exported
    batches = [batch_of(*sizes) for sizes in SIZES]
    torch.export.save(program, tmp_path / "program.pt2")
    with torch.no_grad():
        torch.save([(as_tensors(batch), emb(batch)) for batch in batches], tmp_path / "cases.pt")
    script = """if True:
        import sys
        sys.modules["sparseloom"] = None  # Importing it now fails.
        import torch
        program, cases = torch.export.load("program.pt2"), torch.load("cases.pt")
        torch.testing.assert_close(program.module()(cases[0][0]), cases[0][1])
        module = program.module(check_guards=False)  # They ask for two bags or more.
        for batch, expected in cases:
            torch.testing.assert_close(module(batch), expected)
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("outside", [-1, ROWS])
def test_a_program_refuses_an_id_outside_its_table(exported, outside):
    batch = as_tensors(batch_of(3, 4))
    batch["ids"][1] = outside
    with pytest.raises(IndexError):
        exported[1].module()(batch)


def test_it_compiles_as_one_graph():
    emb, batch = one_table(padding_id=1), {"x": random_bags(4, weighted=True)}
    compiled = torch.compile(emb.to_torch(), fullgraph=True, backend="eager")
    assert_close(compiled(batch), emb(batch))
    assert_close(compiled(as_tensors(batch)), emb(batch))


def test_onnx_runtime(exported, tmp_path):
    emb, program = exported
    torch.onnx.export(program, f=tmp_path / "tables.onnx", verbose=False)
    runtime = onnxruntime.InferenceSession(
        tmp_path / "tables.onnx", providers=["CPUExecutionProvider"]
    )

    def run(batch):
        parts = [(x,) if torch.is_tensor(x) else x for x in as_tensors(batch).values()]
        arrays = [tensor.numpy() for part in parts for tensor in part]
        inputs = {each.name: a for each, a in zip(runtime.get_inputs(), arrays, strict=True)}
        return dict(zip(emb.features, map(torch.tensor, runtime.run(None, inputs)), strict=True))

    for sizes in SIZES:
        batch = batch_of(*sizes)
        assert_close(run(batch), emb(batch))
    for outside in (-1, ROWS):
        batch["ids"][1] = outside
        with pytest.raises(Exception, match="out of data bounds"):
            run(batch)
