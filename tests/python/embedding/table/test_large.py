"""16-bit, hashed and dynamic tables, the int8 export, and what large tables cost in memory."""

import subprocess
import sys
from collections import Counter

import pytest
import torch

import sparseloom as sl
from embedding_support import assert_equals, module_of, one_table, random_bags, snapshot, train_step

EXTREME_IDS = [-(2**63), -2, -1, 0, 2**32, 2**63 - 1]


def dynamic(device, start=0.0, **options):
    """Each update takes 1 from a row for each occurrence of its id."""
    initializer = sl.Initializer("constant", start)
    table = sl.TableConfig(0, 1, name="t", dynamic=True, initializer=initializer, **options)
    return module_of(table, sl.optim.SGD(1), device)


def contents(emb):
    return dict(zip(emb.table_ids("t").tolist(), emb.table("t")[:, 0].tolist(), strict=True))


@pytest.mark.parametrize(
    ("dtype", "start"), [(torch.bfloat16, 1), (torch.float16, -1), (torch.float16, 2**-20)]
)
def test_stochastic_rounding_accumulates_small_updates(dtype, start, device):
    rate = abs(start) * 1e-4
    weights = torch.full((64, 203), start, dtype=dtype)
    assert torch.equal(weights - rate, weights)
    emb = one_table(weights, sl.optim.SGD(rate), device, dtype=dtype)
    for _ in range(200):
        train_step(emb, torch.arange(64))
    assert (start - emb.table("t").double().mean().item()) / (200 * rate) == pytest.approx(1, 0.05)


def test_hashed_ids_spread_evenly_and_never_move(device):
    emb = one_table(torch.arange(100)[:, None], sl.optim.SGD(1), device, hashed=True)
    for ids in (torch.arange(50_000), torch.arange(50_000) << 40):
        counts = emb({"x": ids})["x"].long().flatten().bincount(minlength=100)
        assert 400 < counts.min() <= counts.max() < 600
    # The first output of SplitMix64 from seed 0.
    assert emb({"x": torch.tensor(0)})["x"] == 0xE220A8397B1DCDAF % 100
    before = emb({"x": torch.tensor(EXTREME_IDS[:1])})["x"]
    train_step(emb, EXTREME_IDS[:1])
    assert_equals(emb({"x": torch.tensor(EXTREME_IDS[:1])})["x"], before - 1)


def test_any_id_gets_its_own_row_at_the_update(device):
    emb = dynamic(device, start=10)
    assert_equals(emb({"x": torch.tensor(EXTREME_IDS)})["x"], torch.zeros(6, 1))
    assert contents(emb) == {}
    train_step(emb, EXTREME_IDS, torch.arange(6, device=device)[:, None])
    assert_equals(emb({"x": torch.tensor(EXTREME_IDS)})["x"][:, 0], [10, 9, 8, 7, 6, 5])


@pytest.mark.parametrize("count", [1, 63, 64, 65, 512, 513, 100_000])
def test_a_long_batch_finds_known_ids_among_unknown_ones_and_padding(count, device):
    emb = dynamic(device, start=0, padding_id=-7)
    known = torch.randint(1, 2**62, (count,)) * 2
    values = torch.arange(1.0, count + 1)
    train_step(emb, known.tolist(), -values[:, None].to(device))
    ids = torch.stack([known, known + 1, torch.full_like(known, -7)])
    expected = torch.stack([values, 0 * values, 0 * values])
    picks = torch.randint(3, (count,)), torch.randperm(count)
    assert_equals(emb({"x": ids[picks]})["x"][:, 0], expected[picks])


@pytest.mark.parametrize("admit_after", [1, 3])
@pytest.mark.parametrize("capacity", [None, 1, 40])
@pytest.mark.parametrize("passes", [1, 20])
def test_admission_and_eviction_follow_a_plain_model(admit_after, capacity, passes, device):
    if passes > 1:
        capacity = None  # Merging passes changes the order of admission, and so who gets the room.
    emb = dynamic(device, admit_after=admit_after, capacity=capacity, padding_id=-7)
    rows, values, last_used, sightings = [], {}, {}, Counter()
    for step in range(60 // passes):
        ids = ((torch.rand(passes, 25) ** 2 * 300).long() - 1) * 7
        for part in ids:
            emb({"x": part})["x"].sum().backward()
        emb.apply_gradients()

        ids = [i for i in ids.flatten().tolist() if i != -7]
        last_used.update({i: step for i in ids if i in values})
        for i in (i for i in ids if i not in values):
            if sightings[i] + 1 < admit_after:
                sightings[i] += 1
                continue
            if len(rows) == capacity:
                oldest = min(rows, key=last_used.get)
                if last_used[oldest] == step:
                    continue
                del values[oldest]
                rows[rows.index(oldest)] = i
            else:
                rows.append(i)
            values[i], last_used[i], sightings[i] = 0, step, 0
        for i in (i for i in ids if i in values):
            values[i] -= 1
        assert contents(emb) == values


def test_growth_and_eviction_between_a_lookup_and_its_update(device):
    emb = dynamic(device, capacity=50, admit_after=2)
    train_step(emb, [1, 1, 2, 2])
    held, late = emb.table("t"), emb({"x": torch.tensor([1, 2])})["x"]
    train_step(emb, [2, *range(100, 149), *range(100, 149)])
    assert 1 not in contents(emb)
    (late * 10).sum().backward()
    emb.apply_gradients()
    assert contents(emb) == {2: -13} | dict.fromkeys(range(100, 149), -2)
    assert_equals(held, [[-2], [-2]])


@pytest.mark.parametrize("hold", [False, True])
def test_growth_keeps_rows_that_span_many_pages(hold, device):
    emb = module_of(sl.TableConfig(0, 100, name="t", dynamic=True), sl.optim.Adagrad(), device)
    train_step(emb, torch.arange(20_000))
    before, held = snapshot(emb), emb.state_dict() if hold else {}
    train_step(emb, torch.tensor([-1]))
    for name in ("t.weight", "t.accumulator"):
        assert torch.equal(emb.state_dict()[name][:-1], before[name])
        assert not hold or torch.equal(held[name], before[name])


def test_spare_rows_are_not_saved(device):
    emb = module_of(sl.TableConfig(1000, 1, name="t", dynamic=True), device=device)
    train_step(emb, [5, 6])
    assert emb.state_dict()["t.weight"].untyped_storage().nbytes() == 8


@pytest.mark.parametrize("feature", [{}, {"max_sequence_length": 3}])
def test_a_dynamic_table_trains_like_a_fixed_one(feature, device):
    modules = []
    for is_dynamic in (False, True):
        torch.manual_seed(3)
        table = sl.TableConfig(30, 5, name="t", dynamic=is_dynamic)
        modules.append(emb := module_of(table, sl.optim.Adagrad(0.1), device, **feature))
        for _ in range(5):
            emb({"x": random_bags(30)})["x"].sum().backward()
            sl.clip_grad_norm_(emb, 1)
            emb.apply_gradients()
    fixed, grown = modules
    assert_equals(grown.table("t"), fixed.table("t")[grown.table_ids("t")])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int8_export_stays_within_half_a_step(dtype, device):
    weights = torch.randn(500, 33) * torch.logspace(-4, 2, 500)[:, None]
    weights[0], weights[1] = 0, 5
    emb = one_table(weights, device=device, dtype=dtype)
    table, exported = emb.table("t").float(), emb.export_int8("t")
    assert exported.codes.dtype == torch.int8
    bound = (table.amax(1) - table.amin(1)) / 510 + table.abs().amax(1) * 3e-7
    assert ((exported.dequantize() - table).abs().amax(1) <= bound).all()
    assert_equals(exported.dequantize(torch.tensor([[1]])), torch.full((1, 1, 33), 5))


PRELUDE = """
import resource, sys, torch, sparseloom as sl

def kilobytes(field):
    return next(int(s.split()[1]) for s in open("/proc/self/status") if s.startswith(field))

def make(rows, **options):
    table = sl.TableConfig(rows, 64, name="t", **options)
    return sl.Embedding({"x": sl.FeatureConfig(table)}, sl.optim.Adagrad())

def backward(emb, rows):
    emb({"x": torch.randint(rows, (4096,))})["x"].sum().backward()

warm = make(10)
backward(warm, 10)
warm.apply_gradients()
idle = kilobytes("VmRSS")
"""

MEMORY_SCRIPTS = {
    "a mapped table trains under a smaller limit": """
limit = (kilobytes("VmData") + 100_000) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
emb = make(1_000_000, path=sys.argv[1])
for _ in range(20):
    backward(emb, 1_000_000)
    emb.apply_gradients()
assert emb.state_dict()["t.step"] == 20
try:
    make(1_000_000)
    sys.exit("the limit does not bind")
except RuntimeError:
    pass
""",
    "saving and loading copy no table": """
emb = make(1_000_000)
backward(emb, 1_000_000)
emb.apply_gradients()
torch.save(emb.state_dict(), sys.argv[1])
emb.load_state_dict(torch.load(sys.argv[1], mmap=True), assign=True)
backward(emb, 1_000_000)
emb.apply_gradients()
ratio = (kilobytes("VmHWM") - idle) / 500_000
print(ratio)
assert ratio < 1.1
""",
    "a dynamic table grows without a second copy": """
emb = make(0, dynamic=True)
for first in range(0, 1_000_000, 4096):
    emb({"x": torch.arange(first, first + 4096)})["x"].sum().backward()
    emb.apply_gradients()
    if first > 500_000:
        ratio = (kilobytes("VmHWM") - idle) / (kilobytes("VmRSS") - idle)
        assert ratio < 1.1, ratio
""",
    "forgetting to apply stays bounded": """
emb = make(1000)
for _ in range(600):
    backward(emb, 1000)
assert kilobytes("VmRSS") - idle < 100_000
""",
}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("claim", MEMORY_SCRIPTS)
def test_memory(claim, tmp_path):
    command = [sys.executable, "-c", PRELUDE + MEMORY_SCRIPTS[claim], tmp_path / "file"]
    subprocess.run(command, check=True)
