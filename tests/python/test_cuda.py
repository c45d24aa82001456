"""What only a GPU shows: deferred faults, graphs, streams, and sizes that fill the device.

Tests that take ``device`` also run on the CPU, which keeps them working between GPU checks.
"""

import json
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import sparseloom as sl

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SIZE = 5000
ADAM = sl.optim.Adam(learning_rate=0.01)


def skewed_pattern(device, seed):
    """Rows for a group of lanes, a warp and a block. Column 0 is long too."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(0, 4, (SIZE,), generator=generator)
    lengths[100:109] = torch.tensor([0, 9, 33, 255, 257, 1023, 1025, 4097, SIZE])
    rows = torch.repeat_interleave(lengths)
    steps = torch.arange(len(rows)) - (lengths.cumsum(0) - lengths)[rows]
    col = steps * (SIZE // lengths[rows])
    crow = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    return sl.CSR(crow.to(device), col.to(device), torch.ones(len(col)).to(device), (SIZE, SIZE))


class Operands:
    """The same numbers on any device."""

    def __init__(self, device, dtype=torch.float64, dim=8, heads=3):
        generator = torch.Generator().manual_seed(0)

        def draw(*shape):
            numbers = torch.randn(shape, generator=generator, dtype=torch.float64)
            return numbers.to(device, dtype).requires_grad_()

        a, b = skewed_pattern(device, 1), skewed_pattern(device, 2)
        self.a, self.b = a.with_values(draw(a.nnz, heads)), b.with_values(draw(b.nnz, heads))
        self.x, self.y = draw(SIZE, heads, dim), draw(SIZE, heads, dim)
        self.factor = draw()
        self.leaves = [self.a.values, self.b.values, self.x, self.y, self.factor]

    def forward_and_backward(self, op):
        out = op(self)
        gradients = torch.autograd.grad(out, self.leaves, out.detach().cos(), allow_unused=True)
        return [out.detach(), *(gradient for gradient in gradients if gradient is not None)]


OPS = {
    "softmax": lambda o: sl.softmax(o.a).values,
    "log_softmax": lambda o: sl.log_softmax(o.a, dim=0).values,
    "raw_softmax": lambda o: torch.ops.sparseloom.sparse_matrix_softmax(o.a.crow, o.a.values),
    "mul": lambda o: sl.mul(o.a, o.factor).values,
    "add": lambda o: sl.add(o.a, o.b, o.factor, 2.0).values,
    "maximum": lambda o: sl.maximum(o.a, o.b).values,
    "sum": lambda o: sl.sum(o.a, 0) + sl.sum(o.a, 1),
    "matmul": lambda o: sl.matmul(o.a, o.x),
    "edge_scores": lambda o: sl.edge_scores(o.a, o.x[..., 0], o.y[..., 0]).values,
    "sampled_matmul": lambda o: sl.sampled_matmul(o.a, o.x, o.y).values,
    "attention": lambda o: sl.attention(o.x, o.y, o.y, o.a, bias=o.a.values),
}
every_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS.keys())
one_head_or_several = pytest.mark.parametrize("heads", [1, 3])


class EmbeddingStep:
    """One id is frequent enough to be split across blocks."""

    def __init__(self, device, optimizer=ADAM):
        torch.manual_seed(0)
        table = sl.TableConfig(vocabulary_size=500, dim=20, name="items")
        features = {name: sl.FeatureConfig(table) for name in ("history", "item")}
        self.module = sl.Embedding(features, optimizer=optimizer)
        self.module.to(device)
        self.ids = (torch.randint(500, (6000,)) * torch.randint(2, (6000,))).to(device)
        self.items = torch.randint(500, (300,)).to(device)
        self.offsets = torch.arange(0, 6001, 20, device=device)

    def __call__(self):
        activations = self.module({"history": sl.Bags(self.ids, self.offsets), "item": self.items})
        (activations["history"] + activations["item"] + 1).square().sum().backward()
        self.module.apply_gradients()

    def table(self):
        return self.module.table("items").detach().clone()


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@every_op
@one_head_or_several
def test_repeats_the_same_bits(op, heads, device):
    operands = Operands(device, torch.float32, heads=heads)
    assert_same_bits(operands.forward_and_backward(op), operands.forward_and_backward(op))


def test_attention_ignores_the_address_of_its_gradient(device):
    """Backward must add a huge score up as forward did, or the only weight of a row is not 1."""
    q, k, v = (torch.randn(3, 50, 64, device=device) * 1000).requires_grad_()
    upstream = torch.randn(1 + v.numel(), device=device)[1:].view_as(v)
    out = sl.attention(q, k, v, sl.CSR.from_dense(torch.eye(50, device=device)))
    torch.testing.assert_close(torch.autograd.grad(out, v, upstream)[0], upstream)


def test_embedding_step_repeats_the_same_bits(device):
    first, second = EmbeddingStep(device), EmbeddingStep(device)
    before = first.table()
    first()
    second()
    assert not torch.equal(first.table(), before)
    assert_same_bits(first.table(), second.table())


def test_bad_index_is_raised_by_name_and_only_once(device):
    values = torch.ones(2, device=device)
    softmax = torch.ops.sparseloom.sparse_matrix_softmax
    bad_crow = torch.tensor([0, 2**30, 2], device=device)
    with pytest.raises(RuntimeError, match="sparse_matrix_softmax: crow must not decrease"):
        softmax(bad_crow, values)
        sl.check()
    sl.check()
    assert softmax(torch.tensor([0, 2], device=device), values).tolist() == [0.5, 0.5]


def test_bad_index_does_not_reach_the_ops_of_torch(device):
    index = torch.tensor([1, 2**30, 0], device=device)
    with pytest.raises(RuntimeError, match="segment_softmax: index must be in the range"):
        sl.segment_softmax(torch.ones(3, device=device), index, num_nodes=2)
        sl.check()
    assert index.sum().item() == 2**30 + 1


def test_bad_index_blocks_the_update(device):
    step = EmbeddingStep(device)
    before = step.table()
    step.ids[7] = 500
    with pytest.raises((RuntimeError, IndexError), match=r"history.*position 7 has 500"):
        step()
        sl.check()
    assert_same_bits(step.table(), before)


def test_trainer_learns(device, tmp_path):
    executable = Path(sl.__file__).parent / "bin" / "sparseloom"
    if not executable.exists():
        pytest.skip("the trainer is not built")

    def run(*arguments):
        result = subprocess.run(
            [executable, *arguments], cwd=tmp_path, capture_output=True, text=True, check=False
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    pairs = torch.randint(20, (4000, 2)).tolist()
    rows = [f"u{user},i{item},{int(user > item)}" for user, item in pairs]
    (tmp_path / "data.csv").write_text("\n".join(["user,item,liked", *rows]))
    (tmp_path / "config.json").write_text(run("init", "data.csv", "--label", "liked"))
    run("train", "config.json", "--set", f"train.device={device}", "--out", "run")
    assert json.loads(run("eval", "run", "--data", "data.csv"))["auc"] > 0.9


@contextmanager
def forbidding_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def capture(step):
    """Warms ``step`` up once on a side stream, as capture requires, and then captures it."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = step()
    return graph, result


@needs_gpu
@pytest.mark.gpu
class TestOnGpu:
    @every_op
    @pytest.mark.parametrize(("dim", "heads"), [(8, 3), (33, 3), (132, 1)])
    def test_matches_the_cpu(self, op, dim, heads):
        actual = Operands("cuda", dim=dim, heads=heads).forward_and_backward(op)
        expected = Operands("cpu", dim=dim, heads=heads).forward_and_backward(op)
        torch.testing.assert_close(actual, expected, check_device=False)

    @every_op
    def test_float32_matches_the_cpu(self, op):
        actual = Operands("cuda", torch.float32, heads=1).forward_and_backward(op)
        expected = Operands("cpu", heads=1).forward_and_backward(op)
        for found, wanted in zip(actual, expected, strict=True):
            assert (found.cpu() - wanted).norm() <= 1e-3 * wanted.norm()

    @pytest.mark.parametrize("optimizer", [ADAM, sl.optim.RowwiseAdagrad(learning_rate=0.01)])
    def test_embedding_step_matches_the_cpu(self, optimizer):
        actual, expected = EmbeddingStep("cuda", optimizer), EmbeddingStep("cpu", optimizer)
        actual()
        expected()
        torch.testing.assert_close(actual.table().cpu(), expected.table())

    def test_split_rows_match_the_cpu(self):
        """One row and one column are long enough to be shared by blocks."""
        size = 40_000
        every, zero = torch.arange(size), torch.zeros(size, dtype=torch.int64)
        edges = torch.stack([torch.cat([every, zero]), torch.cat([zero, every])])
        star = sl.CSR.from_edge_index(edges, size, torch.randn(2 * size, dtype=torch.float64))
        features = torch.randn(size, 2, dtype=torch.float64)

        def results(device):
            values, x = (each.to(device).requires_grad_() for each in (star.values, features))
            a = star.to(device).with_values(values)
            out = sl.softmax(a) @ x + sl.attention(x, x, x, a.pattern) + sl.sum(a, 1)[:, None]
            return out, *torch.autograd.grad(out.sin().sum(), (values, x))

        torch.testing.assert_close(results("cuda"), results("cpu"), check_device=False)

    def test_bad_index_is_raised_by_a_later_call(self):
        operands = Operands("cuda")
        crow = operands.a.crow + 1
        sl.softmax(operands.a)  # Loading a kernel for the first time may wait for the device.
        OPS["raw_softmax"](operands)
        torch.cuda._sleep(10**9)  # Keeps the check from running before the call returns.
        torch.ops.sparseloom.sparse_matrix_softmax(crow, operands.a.values)
        torch.cuda.synchronize()
        with pytest.raises(RuntimeError, match="sparse_matrix_softmax: crow must start at 0"):
            sl.softmax(operands.a)

    @every_op
    def test_known_patterns_never_wait(self, op):
        operands = Operands("cuda")
        expected = operands.forward_and_backward(op)
        with forbidding_waits():
            actual = operands.forward_and_backward(op)
        assert_same_bits(actual, expected)

    @every_op
    @one_head_or_several
    def test_graph_replays_on_new_values(self, op, heads):
        operands = Operands("cuda", heads=heads)
        graph, results = capture(lambda: operands.forward_and_backward(op))
        for leaf in operands.leaves:
            leaf.detach().mul_(0.5)
        graph.replay()
        assert_same_bits(results, operands.forward_and_backward(op))

    def test_graph_replays_embedding_steps_and_reports_faults(self):
        captured, eager = EmbeddingStep("cuda"), EmbeddingStep("cuda")
        graph, _ = capture(captured)
        for _ in range(2):
            graph.replay()
        for _ in range(3):
            eager()
        assert_same_bits(captured.table(), eager.table())

        captured.ids[0] = -1
        graph.replay()
        with pytest.raises(RuntimeError, match="position 0 has -1"):
            sl.check()
        assert_same_bits(captured.table(), eager.table())

    def test_graph_follows_a_scheduler(self):
        def trained(replays):
            step = EmbeddingStep("cuda", sl.optim.SGD(0.01))
            rate = torch.tensor(1.0, device="cuda")
            optimizer = torch.optim.Adam(step.module.parameters(), rate, capturable=True)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            step.module.attach(optimizer)
            run = capture(step)[0].replay if replays else step() or step
            for _ in range(3):
                scheduler.step()
                run()
            return step.table()

        assert_same_bits(trained(replays=True), trained(replays=False))

    def test_kernels_follow_the_current_stream(self):
        a = Operands("cuda").a
        expected = sl.softmax(a).values
        late = a.with_values(torch.zeros_like(a.values))
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)
            late.values.copy_(a.values.detach())
            actual = sl.softmax(late).values
        torch.cuda.synchronize()
        assert_same_bits(actual, expected)

    @pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
    def test_kernels_follow_the_tensors_device(self):
        op = OPS["attention"]
        actual = Operands("cuda:1").forward_and_backward(op)
        assert torch.cuda.current_device() == 0
        expected = Operands("cuda:0").forward_and_backward(op)
        torch.testing.assert_close(actual, expected, check_device=False)

    def test_offsets_past_32_bits(self):
        if torch.cuda.mem_get_info()[0] < 16 * 2**30:
            pytest.skip("needs 16 GiB of free GPU memory")
        nnz, heads = 2**26 + 4, 32
        crow = torch.arange(0, nnz + 1, 4, device="cuda", dtype=torch.int32)
        values = torch.zeros(nnz, heads, device="cuda", dtype=torch.float16)
        out = torch.ops.sparseloom.sparse_matrix_softmax(crow, values)
        assert out.min().item() == out.max().item() == 0.25
