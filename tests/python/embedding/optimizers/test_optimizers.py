import inspect

import pytest
import torch

import sparseloom as sl
from embedding_support import (
    OPTIMIZERS,
    TABLE,
    assert_equals,
    assert_same_bits,
    bags_of_one,
    module_of,
    one_table,
    pooled,
    random_bags,
    random_ids,
    snapshot,
    train_step,
)
from support import reference_cases


@pytest.mark.parametrize("case", reference_cases("embedding_optimizers"))
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_reference_vectors(case, dtype, device):
    # Columns are independent, so repeating them takes the case through the vector code too.
    def widened(values):
        return torch.tensor(values, dtype=torch.float64, device=device).repeat(1, 7)

    as_tensorflow = {"bias_correction": False} if case["optimizer"] == "Adam" else {}
    optimizer = getattr(sl.optim, case["optimizer"])(**case["arguments"], **as_tensorflow)
    emb = one_table(
        widened(case["table"]), optimizer, device, dtype=dtype, combiner=case["combiner"]
    )
    for step in case["steps"]:
        weights = step["weights"] and torch.tensor(step["weights"], dtype=torch.float64)
        bags = sl.Bags(torch.tensor(step["ids"]), torch.tensor(step["offsets"]), weights)
        train_step(emb, bags, widened(step["upstream"]))
    tolerance = 1e-11 if dtype == torch.float64 else 1e-5
    assert_equals(emb.table("t"), widened(case["expected_table"]), atol=tolerance, rtol=0)


def reference_update(o, w, g, a, b, step):
    """The documented formulas, on whole tables. `a` and `b` are the slots."""
    lr = o.learning_rate
    g = g.clamp(*o.clipvalue) + o.l2 * w
    w = w - o.weight_decay_factor * w
    if o.name == "sgd":
        w = w - lr * g
    elif o.name in ("adagrad", "rowwise_adagrad"):
        a = a + (g**2 if o.name == "adagrad" else (g**2).mean(1, keepdim=True))
        w = w - lr * g / a.sqrt()
    elif o.name == "adagrad_momentum":
        a = o.beta2 * a + (1 - o.beta2) * g**2
        b = o.momentum * b + g * (a + o.epsilon) ** -0.5
        w = w - lr * b
    elif o.name == "adam":
        a, b = o.beta_1 * a + (1 - o.beta_1) * g, o.beta_2 * b + (1 - o.beta_2) * g**2
        if o.bias_correction:
            lr *= (1 - o.beta_2**step) ** 0.5 / (1 - o.beta_1**step)
        w = w - lr * a / (b + o.epsilon**2).sqrt()
    else:
        grown, l1 = a + g**2, o.l1_regularization_strength
        a, b = grown, b + g - (grown.sqrt() - a.sqrt()) * w / lr
        w = (b.clamp(-l1, l1) - b) / (a.sqrt() / lr)
    return w.clamp(o.clip_weight_min, o.clip_weight_max), a, b


REGULARISED = sl.optim.RowwiseAdagrad(
    0.1, clipvalue=(-1, 2), l2=0.1, weight_decay_factor=0.01, clip_weight_max=1
)
REGULARISERS = [
    {"clipvalue": (-0.5, None)},
    {"clipvalue": (None, 0.5)},
    {"l2": 0.5},
    {"weight_decay_factor": 0.1},
    {"clip_weight_min": -0.1},
    {"clip_weight_max": 0.1},
]


@pytest.mark.parametrize(
    "optimizer",
    [*OPTIMIZERS, *(sl.optim.Adagrad(0.1, **each) for each in REGULARISERS)],
    ids=lambda o: o.name,
)
@pytest.mark.parametrize("dim", [16, 32, 48, 64])
@pytest.mark.parametrize("form", [torch.clone, bags_of_one])
def test_float32_at_the_widths_that_have_kernels_of_their_own(optimizer, dim, form, device):
    # Some rows are used once and some often, and there are several runs of each.
    emb = one_table(torch.randn(3000, dim), optimizer, device, dtype=torch.float32)
    w = emb.table("t").double()
    state = (w, w * 0 + getattr(optimizer, "initial_accumulator_value", 0), w * 0)
    for step in (1, 2):
        ids = torch.randint(3000, (2500,), device=device)
        upstream = torch.rand(2500, dim, device=device) + 0.1
        upstream[:, ::2] *= -1  # Sums stay away from 0, where Adam would magnify rounding.
        train_step(emb, form(ids), upstream)
        gradient = torch.zeros_like(w).index_add(0, ids, upstream.double())
        touched = (gradient != 0) | (not getattr(optimizer, "lazy_adam", True))
        updated = reference_update(optimizer, state[0], gradient, *state[1:], step)
        state = [new.where(touched, old) for new, old in zip(updated, state, strict=True)]
    assert_equals(emb.table("t").double(), state[0], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("weighted", [False, True])
def test_more_repeated_rows_than_are_summed_at_once(count, weighted, device, threads):
    threads(count)
    table = torch.zeros(5000, 1030)
    emb = one_table(table, sl.optim.SGD(1), device, dtype=torch.float32, combiner="sum")
    ids, upstream = torch.randint(5000, (12_000,)), torch.randint(9, (3000, 1030)).float()
    weights = torch.randint(1, 4, ids.shape).float() if weighted else None
    train_step(emb, sl.Bags(ids, 4 * torch.arange(3001), weights), upstream.to(device))
    terms = upstream.repeat_interleave(4, 0) * (weights[:, None] if weighted else 1)
    assert torch.equal(emb.table("t").cpu(), table.index_add(0, ids, -terms))


@pytest.mark.parametrize("optimizer", [*OPTIMIZERS, REGULARISED], ids=lambda o: o.name)
@pytest.mark.parametrize(("dim", "batch"), [(1, 5), (19, 40), (72, 300)])
@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_shared_table_with_many_duplicates(optimizer, dim, batch, combiner, device):
    config = sl.TableConfig(200, dim, combiner=combiner, name="t", dtype=torch.float64)
    emb = sl.Embedding({key: sl.FeatureConfig(config) for key in "abc"}, optimizer).to(device)
    w = emb.table("t").clone()
    state = (w, w * 0 + getattr(optimizer, "initial_accumulator_value", 0), w * 0)
    for step in range(1, 4):
        a, b = (random_bags(200, batch, device, weighted) for weighted in (False, True))
        c = torch.randint(20, (batch,), device=device)
        upstream = torch.randn(batch, 3 * dim, dtype=torch.float64, device=device)
        torch.cat(list(emb({"a": a, "b": b, "c": c}).values()), 1).backward(upstream)
        emb.apply_gradients()

        w = state[0].clone().requires_grad_()
        torch.cat([pooled(w, a, combiner), pooled(w, b, combiner), w[c]], 1).backward(upstream)
        touched = torch.cat([a.ids, b.ids, c]).bincount(minlength=200)[:, None] > 0
        touched |= not getattr(optimizer, "lazy_adam", True)
        updated = reference_update(optimizer, state[0], w.grad, *state[1:], step)
        state = [new.where(touched, old) for new, old in zip(updated, state, strict=True)]
    assert_equals(emb.table("t"), state[0])


@pytest.mark.parametrize("rows", [31, 32, 5_000, 1_000_000])
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("form", [torch.clone, bags_of_one])
def test_each_row_is_updated_once_with_all_its_entries(rows, count, form, threads, device):
    """Around the size from which a CPU hashes rows, some of which then collide."""
    threads(count)
    config = sl.TableConfig(rows, 4, name="t", padding_id=1, initializer=sl.Initializer("constant"))
    emb = module_of(config, sl.optim.Adagrad(1, initial_accumulator_value=0), device)
    ids = torch.randint(rows, (20_000,))[(torch.rand(20_000) ** 2 * 20_000).long()]
    ids[::7] = 1
    train_step(emb, form(ids))
    counts = ids[ids != 1].bincount(minlength=rows)
    assert_equals(emb.state_dict()["t.accumulator"][:, 0], counts**2, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("ours", "make_theirs"),
    [
        (sl.optim.SGD(0.1), lambda p: torch.optim.SGD(p, 0.1)),
        (
            sl.optim.Adagrad(0.1),
            lambda p: torch.optim.Adagrad(p, 0.1, initial_accumulator_value=0.1, eps=0),
        ),
        (
            sl.optim.Adam(0.1, epsilon=1e-8, sum_inside_sqrt=False),
            lambda p: torch.optim.SparseAdam(p, 0.1),
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_ten_steps_equal_embedding_bag(ours, make_theirs, device):
    bag = torch.nn.EmbeddingBag(50, 16, sparse=True, include_last_offset=True, device=device)
    emb, theirs = sl.Embedding.from_modules({"x": bag}, ours), make_theirs(bag.parameters())
    for _ in range(10):
        bags, upstream = random_bags(50, device=device), torch.randn(12, 16, device=device)
        train_step(emb, bags, upstream)
        theirs.zero_grad()
        bag(bags.ids, bags.offsets).backward(upstream)
        theirs.step()
    assert_equals(emb.table("x"), bag.weight.detach(), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("tables", [1, 5])
@pytest.mark.parametrize("form", [random_bags, random_ids])
def test_threads_do_not_change_the_bits(tables, form, threads):
    def trained(count):
        torch.manual_seed(0)
        threads(count)
        features = {str(i): sl.FeatureConfig(sl.TableConfig(999, 24)) for i in range(tables)}
        emb = sl.Embedding(features, sl.optim.Adagrad(0.1))
        for rows in emb({key: form(999, 2000) for key in features}).values():
            rows.backward(rows.detach())
        emb.apply_gradients()
        return emb

    assert_same_bits(trained(3), trained(1).state_dict())


def test_micro_batches_are_summed_before_they_are_squared(device):
    emb = one_table([[1] * 9] * 2, sl.optim.Adagrad(0.1, initial_accumulator_value=0), device)
    for gradient in (1, 3):
        upstream = torch.tensor([[gradient], [0]], device=device)
        (emb({"x": torch.tensor([0, 1])})["x"] * upstream).sum().backward()
    emb.apply_gradients()
    assert_equals(emb.table("t"), [[0.9] * 9, [1] * 9])
    assert_equals(emb.state_dict()["t.accumulator"], [[16] * 9, [0] * 9])


def test_only_touched_rows_decay(device):
    optimizer = sl.optim.SGD(
        0.1, weight_decay_factor=0.5, multiply_weight_decay_factor_by_learning_rate=True
    )
    emb = one_table([[1], [1]], optimizer, device)
    for row in (0, 0, 1):
        train_step(emb, [row])
    assert_equals(emb.table("t"), [[0.7075], [0.85]])


def test_state_does_not_grow(device):
    emb = one_table(optimizer=sl.optim.AdagradMomentum(momentum=0.9), device=device)
    shapes = {key: value.shape for key, value in emb.state_dict().items()}
    for step in range(200):
        train_step(emb, [step % 4])
    assert {key: value.shape for key, value in emb.state_dict().items()} == shapes
    assert emb.state_dict()["t.step"] == 200


@pytest.mark.parametrize(
    ("gradient", "weight"),
    [(torch.nan, 1), (torch.inf, 1), (1, torch.nan), (3e38, 1), (1e20, 1e20)],
)
def test_a_gradient_that_is_not_finite_refuses_the_step(gradient, weight, device):
    features = {key: sl.FeatureConfig(sl.TableConfig(4, 2, combiner="sum")) for key in "xy"}
    emb = sl.Embedding(features, sl.optim.Adam()).to(device)
    before = snapshot(emb)
    rows = emb({"x": torch.tensor([0]), "y": sl.Bags.from_lists([[1, 1]], [[weight, weight]])})
    (rows["x"] + rows["y"] * gradient).sum().backward()
    emb({"x": torch.tensor([2])})["x"].sum().backward()
    with pytest.raises(RuntimeError, match="gradient is not finite"):
        emb.apply_gradients()
        sl.check()
    assert_same_bits(emb, before)
    train_step(emb, [0])
    assert emb.state_dict()["table_0.step"] == 1


def test_each_table_has_its_own_optimizer_and_may_be_frozen(device):
    def table(name, **options):
        return sl.TableConfig(1, 1, name=name, initializer=torch.zeros(1, 1), **options)

    tables = [table("a"), table("b", optimizer=sl.optim.SGD(5)), table("c", frozen=True)]
    emb = sl.Embedding({t.name: sl.FeatureConfig(t) for t in tables}, sl.optim.Adagrad(2.2**0.5))
    emb.to(device)
    assert "c.accumulator" not in emb.state_dict()

    def step():
        sum(emb(dict.fromkeys("abc", torch.tensor(0))).values()).backward()
        emb.apply_gradients()
        return torch.cat([emb.table(name)[0] for name in "abc"])

    assert_equals(step(), [-(2**0.5), -5, 0])
    emb.set_frozen("a")
    emb.set_frozen("c", False)
    assert_equals(step(), [-(2**0.5), -10, -(2**0.5)])


def test_callable_learning_rates(device):
    rates = iter([1, 2, 4])
    for rate in (lambda: next(rates), lambda step: 2**step):
        emb = one_table([[0]], sl.optim.SGD(rate), device)
        for _ in range(3):
            train_step(emb, [0])
        assert_equals(emb.table("t"), [[-7]])


def test_tables_that_share_a_callable_rate_ask_it_once(device):
    rates, zeros = iter([1, 2]), sl.Initializer("constant")
    tables = {name: sl.TableConfig(1, 1, name=name, initializer=zeros) for name in "ab"}
    features = {name: sl.FeatureConfig(table) for name, table in tables.items()}
    emb = sl.Embedding(features, sl.optim.SGD(lambda: next(rates))).to(device)
    sum(emb(dict.fromkeys("ab", torch.tensor(0))).values()).backward()
    emb.apply_gradients()
    assert_equals(torch.cat([emb.table(name) for name in "ab"]), [[-1], [-1]])


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda o: o.name)
def test_a_rate_of_zero_moves_nothing(optimizer, device):
    emb = one_table(TABLE, type(optimizer)(0), device)
    train_step(emb, [0, 1])
    assert_equals(emb.table("t"), TABLE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"learning_rate": -1}, "learning_rate must be finite and at least 0, but is -1"),
        ({"beta_1": 1}, r"beta_1 must be in the range \[0, 1\)"),
        ({"beta1": 0.5}, 'no argument "beta1"; it takes learning_rate, beta_1'),
        ({"lazy_adam": 0.5}, "lazy_adam must be true or false"),
        ({"clipvalue": (1, -1)}, "clipvalue must not be an empty range"),
        ({"epsilon": "small"}, "epsilon cannot be 'small'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        sl.optim.Adam(**arguments)


@pytest.mark.parametrize("kind", sl.optim.Optimizer.__subclasses__())
def test_a_signature_shows_the_arguments_and_defaults_of_the_library(kind):
    library, _ = torch.ops.sparseloom._describe_optimizer(kind.name, {})
    own = dict(inspect.signature(kind).parameters)
    del own["common"]
    assert {*own, *sl.optim.CommonArguments.__annotations__} == set(library)
    for name, parameter in own.items():
        assert parameter.default == library[name]
        other = not library[name] if isinstance(library[name], bool) else library[name] / 2 or 0.5
        assert getattr(kind(**{name: other}), name) == other
