import pytest
import torch

import sparseloom as sl
from embedding_support import (
    TABLE,
    assert_equals,
    assert_same_bits,
    module_of,
    one_table,
    pooled,
    random_bags,
    snapshot,
    train_step,
)
from support import reference_cases

COMBINERS = ["sum", "mean", "sqrtn"]


@pytest.mark.parametrize("case", reference_cases("embedding_lookup"))
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_reference_vectors(case, index_dtype, device):
    feature = {"max_sequence_length": case["max_sequence_length"]}
    emb = one_table(case["table"], None, device, feature, combiner=case["combiner"])
    ids, offsets = (torch.tensor(case[key], dtype=index_dtype) for key in ("ids", "offsets"))
    weights = case["weights"] and torch.tensor(case["weights"], dtype=torch.float64)
    assert_equals(emb({"x": sl.Bags(ids, offsets, weights)})["x"], case["expected"])
    if weights is not None:
        bags = sl.Bags(ids, offsets, weights.requires_grad_())
        assert_equals(emb({"x": bags})["x"], case["expected"])


@pytest.mark.parametrize("dim", [1, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 251])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_every_width_and_dtype(dim, dtype, device):
    for combiner in COMBINERS:
        emb = one_table(torch.randn(30, dim), device=device, dtype=dtype, combiner=combiner)
        table = emb.table("t").double()
        for weighted in (False, True):
            bags = random_bags(30, device=device, weighted=weighted)
            result = emb({"x": bags})["x"]
            assert result.dtype == torch.promote_types(dtype, torch.float32)
            assert_equals(result, pooled(table, bags, combiner))
        assert_equals(emb({"x": bags.ids})["x"], table[bags.ids])


def test_weighted_bag_and_its_gradients(device):
    weights = torch.tensor([1.0, 3.0], device=device, requires_grad=True)
    bags = sl.Bags(torch.tensor([0, 2]), torch.tensor([0, 2]), weights)
    sqrtn = one_table(device=device, combiner="sqrtn")({"x": bags})["x"]
    assert_equals(sqrtn, [[5.059644, 6.324555]], atol=1e-6, rtol=0)
    emb = one_table(optimizer=sl.optim.SGD(1), device=device)
    assert_equals(emb({"x": bags})["x"], [[4, 5]])
    train_step(emb, bags)
    assert_equals(weights.grad, [-1.5, 0.5])
    assert_equals(emb.table("t"), [[0.75, 1.75], [3, 4], [4.25, 5.25], [7, 8]])


def test_empty_bags(device):
    emb = one_table(device=device)
    assert_equals(emb({"x": sl.Bags.from_lists([[], [0, 2], []])})["x"], [[0, 0], [3, 4], [0, 0]])
    for nothing in (sl.Bags.from_lists([]), torch.zeros(0, dtype=torch.int64)):
        assert emb({"x": nothing})["x"].shape == (0, 2)
        train_step(emb, nothing)
    assert_equals(emb.table("t"), TABLE)


@pytest.mark.parametrize("combiner", COMBINERS)
def test_derivatives_of_weights(combiner, device):
    emb = one_table(torch.randn(9, 3), device=device, combiner=combiner, padding_id=1)
    bags = random_bags(9, batch=5, device=device, weighted=True)

    def lookup(weights):
        return emb({"x": sl.Bags(bags.ids, bags.offsets, weights)})["x"]

    assert torch.autograd.gradcheck(lookup, bags.weights.requires_grad_(), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lookup, bags.weights)


@pytest.mark.parametrize("padding_id", [-1, 0, 4])
def test_padding_is_left_out(padding_id, device):
    emb = one_table(optimizer=sl.optim.SGD(1), device=device, padding_id=padding_id)
    bags = sl.Bags.from_lists([[1, padding_id, 3], [padding_id]])
    assert_equals(emb({"x": bags})["x"], [[5, 6], [0, 0]])
    assert_equals(emb({"x": bags.ids})["x"], [[3, 4], [0, 0], [7, 8], [0, 0]])
    # A gradient that reaches no row cannot spoil the step.
    train_step(emb, bags, torch.tensor([[1], [torch.nan]], device=device))
    assert_equals(emb.table("t"), [[1, 2], [2.5, 3.5], [5, 6], [6.5, 7.5]])


def test_sequences_train_only_the_ids_they_keep(device):
    emb = one_table(TABLE, sl.optim.SGD(1), device, {"max_sequence_length": 2})
    upstream = torch.tensor([[[1], [2]], [[3], [4]]], device=device)
    train_step(emb, sl.Bags.from_lists([[0, 1, 2], [1]]), upstream)
    assert_equals(emb.table("t"), [[0, 1], [-2, -1], [5, 6], [7, 8]])


def test_unpooled_rows_and_their_pattern(device):
    emb = one_table(device=device, feature={"pooled": False})
    bags = random_bags(4, device=device)
    rows = emb({"x": bags})["x"]
    assert_equals(rows, emb.table("t")[bags.ids])
    summed = sl.CSR(bags.offsets, bags.pattern().col, rows.new_ones(len(rows)), (12, len(rows)))
    assert bags.pattern().shape == summed.shape
    assert_equals(summed @ rows, pooled(emb.table("t"), bags, "sum"))


def test_any_leading_shape(device):
    emb = one_table(device=device)
    ids = torch.randint(4, (3, 5, 2), device=device).transpose(0, 1)
    assert_equals(emb({"x": ids})["x"], emb.table("t")[ids])
    assert_equals(emb({"x": torch.tensor(2)})["x"], [5, 6])
    flat = random_bags(4, device=device)
    bags = sl.Bags(flat.ids, flat.offsets, shape=(3, 4))
    assert bags.lengths.shape == (3, 4)
    assert_equals(emb({"x": bags})["x"], emb({"x": flat})["x"].view(3, 4, 2))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_nested_and_sparse_inputs(device):
    emb = one_table(device=device, combiner="sum")
    rows = [torch.tensor(bag, dtype=torch.int64, device=device) for bag in ([1, 3], [], [2])]
    for layout in (torch.jagged, torch.strided):
        nested = torch.nested.nested_tensor(rows, layout=layout)
        assert_equals(emb({"x": nested})["x"], [[10, 12], [0, 0], [5, 6]])
        weights = [row.double().requires_grad_() for row in rows]
        bags = sl.Bags.from_nested(nested, torch.nested.as_nested_tensor(weights, layout=layout))
        emb({"x": bags})["x"].sum().backward()
        assert_equals(torch.cat([row.grad for row in weights]), [7, 15, 11])
        with pytest.raises(RuntimeError, match="as long as its row of ids"):
            sl.Bags.from_nested(nested, torch.nested.as_nested_tensor(weights[::-1], layout=layout))
    id_values = torch.tensor([[1, 3], [0, 0], [0, 2]], device=device).to_sparse()
    assert_equals(emb({"x": id_values})["x"], [[10, 12], [0, 0], [5, 6]])
    dense = torch.randn(2, 3, 4, dtype=torch.float64, device=device).relu()
    assert_equals(emb({"x": dense.to_sparse()})["x"], dense @ emb.table("t"))
    assert_equals(emb({"x": dense[0].to_sparse_csr()})["x"], dense[0] @ emb.table("t"))


def test_eval_and_no_grad_record_nothing(device):
    emb = one_table(device=device)
    inputs = {"x": torch.tensor([1])}
    assert emb(inputs)["x"].requires_grad
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not emb(inputs)["x"].requires_grad
    assert not emb.eval()(inputs)["x"].requires_grad


def test_the_caller_may_reuse_its_tensors(device):
    emb = one_table(optimizer=sl.optim.SGD(1), device=device, combiner="sum")
    bags = sl.Bags.from_lists([[1], []], [[2], []], device=device)
    emb.enqueue({"x": bags})
    for tensor in (bags.ids, bags.offsets, bags.weights):
        tensor.fill_(99)
    upstream = torch.ones(2, 2, dtype=torch.float64, device=device)
    emb.dequeue()["x"].relu_().backward(upstream)
    upstream.zero_()
    emb.apply_gradients()
    assert_equals(emb.table("t")[1], [1, 2])


@pytest.mark.parametrize("held", [lambda g: g, torch.Tensor.detach, lambda g: g[1:], None])
def test_a_gradient_that_a_hook_holds_is_neither_changed_nor_followed(held, device):
    emb = one_table(optimizer=sl.optim.SGD(1), device=device, combiner="mean")
    rows = emb({"x": sl.Bags.from_lists([[0], [1, 2]], device=device)})["x"]
    seen = []
    rows.register_hook(lambda gradient: seen.append(held(gradient)) if held else None)
    (rows * 2).sum().backward()
    for gradient in seen:
        assert (gradient == 2).all()
        gradient.zero_()
    emb.apply_gradients()
    assert_equals(emb.table("t"), [[-1, 0], [2, 3], [4, 5], [7, 8]])


def test_default_initializer(device):
    torch.manual_seed(1)
    table = module_of(sl.TableConfig(20_000, 16), device=device).table("table_0")
    expected = torch.nn.init.trunc_normal_(torch.empty_like(table), std=0.25, a=-0.5, b=0.5)
    assert table.abs().max() <= 0.5
    assert_equals(table.flatten().sort()[0], expected.flatten().sort()[0], atol=0.01, rtol=0)
    assert torch.corrcoef(table.T).fill_diagonal_(0).abs().max() < 0.04
    torch.manual_seed(1)
    assert torch.equal(
        module_of(sl.TableConfig(50, 16), device=device).table("table_0"), table[:50]
    )


def test_the_normal_initializer_has_its_middle_and_its_tails():
    config = sl.TableConfig(250_000, 16, initializer=sl.Initializer("normal", 0, 1))
    values = module_of(config).table("table_0").flatten()
    edges = torch.tensor([-torch.inf, *torch.arange(-4, 4.1, 0.125), torch.inf]).double()
    expected = len(values) * torch.special.ndtr(edges).diff()
    found = torch.bucketize(values.double(), edges[1:-1]).bincount()
    assert ((found - expected).abs() < 4.5 * expected.sqrt()).all()


@pytest.mark.parametrize(
    ("initializer", "mean", "std"),
    [
        (sl.Initializer("normal", 1, 2), 1, 2),
        (sl.Initializer("uniform", scale=3**0.5), 0, 1),
        (sl.Initializer("constant", 3), 3, 0),
        (torch.nn.init.normal_, 0, 1),
        (torch.ones_like, 1, 0),
    ],
)
def test_other_initializers(initializer, mean, std):
    table = module_of(sl.TableConfig(5000, 8, initializer=initializer)).table("table_0")
    assert_equals(torch.stack([table.mean(), table.std()]), [mean, std], atol=0.03, rtol=0)


def bags_of(ids, offsets, weights=None, **options):
    weights = None if weights is None else torch.tensor(weights)
    return sl.Bags(torch.tensor(ids), torch.tensor(offsets), weights, **options)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (torch.tensor([0, 4]), r'"x": ids must be in the range \[0, 4\), but position 1 has 4'),
        (bags_of([0, 1, -1], [0, 3]), "position 2 has -1"),
        (bags_of([0, 1], [1, 2]), "offsets must start at 0"),
        (bags_of([0, 1], [0, 2, 1, 2]), "offsets must not decrease, but position 2"),
        (bags_of([0, 1], [0, 3]), "offsets must end at the number of entries"),
        (bags_of([0, 1], [0, 2], [1.0]), "weights must be floating with the shape of ids"),
        (bags_of([0, 1], [0, 2], shape=(2, 1)), "shape must hold the 1 bags"),
        (bags_of([[0, 1]], [0, 2]), "ids must have one dimension"),
        (torch.tensor([0.0]), "ids must be int32 or int64"),
        ([0, 1], 'feature "x" must be a tensor or Bags'),
    ],
)
def test_a_refused_batch_changes_nothing(inputs, message, device):
    emb = one_table(device=device)
    before = snapshot(emb)
    with pytest.raises((RuntimeError, TypeError), match=message):
        emb.enqueue({"x": inputs})
        sl.check()
    emb.apply_gradients()
    assert_same_bits(emb, before)


def test_misuse_is_named():
    emb = one_table(feature={"max_sequence_length": 2})
    for call, message in [
        (lambda: emb({"y": torch.tensor([0])}), 'no feature "y"; it has "x"'),
        (lambda: emb({"x": bags_of([0], [0, 1], [1.0])}), "takes no weights"),
        (lambda: emb.table("u"), 'no table "u"; it has "t"'),
        (emb.dequeue, "the queue is empty"),
        (lambda: sl.Bags.from_lists([[1, 2]], [[1.0]]), "bag 0 has 2 ids, but 1 weights"),
        (lambda: module_of(sl.TableConfig(0, 2)), "vocabulary_size must be from 1"),
        (lambda: module_of(sl.TableConfig(2**60, 2)), "vocabulary_size must be from 1"),
        (lambda: module_of(sl.TableConfig(2, 0)), "dim must be from 1"),
        (lambda: module_of(sl.TableConfig(2, 2, combiner="max")), "sum, mean or sqrtn"),
        (lambda: module_of(sl.TableConfig(2, 2, initializer=torch.ones(2))), "must have shape"),
        (
            lambda: sl.Embedding(
                {k: sl.FeatureConfig(sl.TableConfig(2, 2, name="t")) for k in "ab"}
            ),
            'two different tables are named "t"',
        ),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()


def test_a_lookup_that_records_nothing_checks_the_ids_and_leaves_them_alone(device):
    emb, ids = one_table(device=device).eval(), torch.tensor([3, 0, 3], device=device)
    emb.enqueue({"x": ids})
    assert_equals(emb({"x": ids})["x"], [[7, 8], [1, 2], [7, 8]])
    assert ids.tolist() == [3, 0, 3]
    ids[1] = 4
    assert_equals(emb.dequeue()["x"], [[7, 8], [1, 2], [7, 8]])
    with pytest.raises(RuntimeError, match="position 1 has 4"):
        emb({"x": ids})
        sl.check()
