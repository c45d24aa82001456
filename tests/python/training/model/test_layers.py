"""Each layer's saved parameters, put through its formula in dense PyTorch, give the predictions."""

import pytest
import torch
import torch.nn.functional as F

import sparseloom as sl
from support import pytorch_geometric
from trainer_support import layer, write_csv

NODES = 12


class Trained:
    """Trains `layers`, followed by a linear read-out, on a regression."""

    def __init__(self, project, layers, rows):
        project.config["loss"], project.config["data"]["label"] = "mean_squared_error", "spent"
        read_out = [
            layer("flat", "concat", layers[-1]["name"]),
            layer("out", "linear", "flat", units=1),
        ]
        project.config["model"] = [*layers, *read_out]
        project.train()
        self.run, self.weights, self.rows = sl.load("run"), project.weights(), rows
        self.user = self.vectors("users", [row["user"] for row in rows])
        self.item = self.vectors("items", [row["item"] for row in rows])

    def vectors(self, table, names):
        ids, vectors = self.run.table(table)
        return vectors[[ids.index(name) for name in names]]

    def __getitem__(self, name):
        return self.weights[f"layers.y.{name}.weight"]

    def linear(self, name, x):
        return x @ self[name + "matrix"].T + self[name + "bias"]

    def bags(self):
        return [self.vectors("items", filter(None, row["seen"].split("|"))) for row in self.rows]

    def check(self, expected):
        spent = torch.tensor([row["spent"] for row in self.rows])
        matrix, bias = (self.weights[f"layers.out.{part}.weight"] for part in ["matrix", "bias"])
        output = expected.reshape(len(spent), -1) @ matrix.T + bias
        said = (self.run.predict("train.csv") - spent.mean()) / spent.std(correction=0)
        torch.testing.assert_close(said, output[:, 0], atol=1e-4, rtol=1e-4)


def cross(m):
    x = m.user
    for i in range(2):
        x = x + m.user * m.linear(f"{i}.", x @ m[f"{i}.down.matrix"].T)
    return x


def attention(m):
    pooled = []
    for query, bag in zip(m.linear("query.", m.item), m.bags(), strict=True):
        keys = bag.view(-1, 2, 2)
        weights = ((keys * query.view(2, 2)).sum(-1, keepdim=True) / 2**0.5).softmax(0)
        pooled.append((weights * keys).sum(0))
    return torch.stack(pooled)


def batch_norm(m):
    mean, variance = m.weights["buffers.y.mean"], m.weights["buffers.y.variance"]
    assert mean.any()
    return F.batch_norm(m.user, mean, variance, m["gain"][0], m["bias"][0])


def dot(a, b):
    return (a * b).sum(1)


DENSE_CASES = [
    (layer("y", "concat", "user", "item"), lambda m: torch.cat([m.user, m.item], 1)),
    (layer("y", "dot", "user", "item"), lambda m: dot(m.user, m.item)),
    (layer("y", "sum", "user", "item", "user"), lambda m: 2 * m.user + m.item),
    (layer("y", "sum", "seen"), lambda m: torch.stack([bag.sum(0) for bag in m.bags()])),
    (layer("y", "add", "user", "item", alpha=2, beta=-3), lambda m: 2 * m.user - 3 * m.item),
    (layer("y", "mul", "user", "item"), lambda m: m.user * m.item),
    (layer("y", "mul", "user", factor=2, learn=True), lambda m: m.user * m["factor"]),
    (layer("y", "bias", "user", initial=1), lambda m: m.user + m["bias"]),
    (layer("y", "dropout", "user", rate=0.5), lambda m: m.user),
    (layer("y", "activation", "user", function="gelu"), lambda m: F.gelu(m.user)),
    (layer("y", "softmax", "user"), lambda m: m.user.softmax(1)),
    (layer("y", "normalize", "user"), lambda m: F.normalize(m.user)),
    (layer("y", "layer_norm", "user"), lambda m: F.layer_norm(m.user, [4], *m["gain"], *m["bias"])),
    (layer("y", "batch_norm", "user"), batch_norm),
    (layer("y", "linear", "user", units=3, heads=2), lambda m: m.linear("", m.user)),
    (
        layer("y", "mlp", "user", units=[5, 2], activation="tanh", last_activation="sigmoid"),
        lambda m: m.linear("1.", m.linear("0.", m.user).tanh()).sigmoid(),
    ),
    (layer("y", "fm", "user", "item", "item"), lambda m: dot(2 * m.user + m.item, m.item)),
    (
        layer("y", "interaction", "user", "item", "user"),
        lambda m: torch.stack([dot(m.item, m.user), dot(m.user, m.user), dot(m.user, m.item)], 1),
    ),
    (
        layer("y", "interaction", "user", "item", keep_first=True),
        lambda m: torch.cat([m.user, dot(m.item, m.user)[:, None]], 1),
    ),
    (layer("y", "cross", "user", rank=2), cross),
    (layer("y", "attention", "item", "seen", heads=2, project=True), attention),
]


@pytest.mark.parametrize(
    ("config", "formula"), DENSE_CASES, ids=[c["type"] for c, _ in DENSE_CASES]
)
def test_dense_layers(project, config, formula):
    del project.config["data"]["valid"]
    project.config["features"]["seen"]["pooled"] = False
    model = Trained(project, [config], project.train_rows)
    model.check(formula(model))


@pytest.mark.parametrize(("fields", "dim"), [(2, 1), (4, 7), (5, 8), (9, 17), (16, 16), (18, 33)])
def test_the_interaction_has_the_gradient_of_its_formula(project, fields, dim):
    del project.config["data"]["valid"]
    project.config["tables"] = {f"t{i}": {"dim": dim} for i in range(fields)}
    columns = [["user", "item", "shelf"][i % 3] for i in range(fields)]
    features = {f"f{i}": {"column": columns[i], "table": f"t{i}"} for i in range(fields)}
    project.config["features"] = features
    project.config["model"] = [
        layer("pairs", "interaction", *features),
        layer("x", "concat", "pairs", "f0"),
        layer("y", "linear", "x", units=1, bias=False),
    ]
    project.hide_no_ids()
    for out, rate in [("start", 0), ("run", 1)]:
        project.config["optimizer"] = {"type": "sgd", "learning_rate": rate}
        project.train(out=out, epochs=1, batch_size=600)

    start, rows = sl.load("start"), project.train_rows
    tables, vectors = [], []
    for i, column in enumerate(columns):
        ids, table = start.table(f"t{i}")
        tables.append(table.requires_grad_())
        vectors.append(table[[ids.index(row[column]) for row in rows]])
    pairs = [dot(vectors[i], vectors[j]) for i in range(fields) for j in range(i)]
    x = torch.cat([torch.stack(pairs, 1), vectors[0]], 1)
    labels = torch.tensor([float(row["clicked"]) for row in rows])
    logits = x @ project.weights("start")["layers.y.matrix.weight"][0] + labels.mean().logit()
    F.binary_cross_entropy_with_logits(logits, labels).backward()
    for i, table in enumerate(tables):
        step = table.detach() - project.weights()[f"tables.t{i}.weight"]
        torch.testing.assert_close(step, table.grad, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize(
    "units", [[1], [17, 33, 1], [129, 65, 8, 1], [300, 100, 1], [300, 120, 1]], ids=str
)
@pytest.mark.parametrize("count", [1, 2, 3])
def test_linear_maps_have_the_gradients_of_their_formula(project, units, count, threads):
    """Around the sizes up to which our CPU kernels take over. The last block is a part block."""
    del project.config["data"]["valid"]
    project.config["model"] = [layer("y", "mlp", "user", units=units)]
    threads(count)
    project.hide_no_ids()
    for out, rate in [("start", 0), ("run", 1)]:
        project.config["optimizer"] = {"type": "sgd", "learning_rate": rate}
        project.train(out=out, epochs=1, batch_size=600)

    start = {k: v.requires_grad_() for k, v in project.weights("start").items() if "weight" in k}
    del start["tables.items.weight"]
    ids, rows = sl.load("start").table("users")[0], project.train_rows
    x = start["tables.users.weight"][[ids.index(row["user"]) for row in rows]]
    for i in range(len(units)):
        matrix, bias = (start[f"layers.y.{i}.{part}.weight"] for part in ["matrix", "bias"])
        x = F.linear(x.relu() if i else x, matrix, bias[0])
    labels = torch.tensor([float(row["clicked"]) for row in rows])
    F.binary_cross_entropy_with_logits(x[:, 0] + labels.mean().logit(), labels).backward()
    for name, value in start.items():
        step = value.detach() - project.weights()[name]
        torch.testing.assert_close(step, value.grad, atol=1e-6, rtol=1e-4)


def test_a_sequence_is_padded_with_zeros(project):
    del project.config["data"]["valid"]
    project.config["features"]["seen"].update(max_sequence_length=2, dropout=0.2)
    model = Trained(project, [layer("y", "concat", "seen")], project.train_rows)
    model.check(torch.stack([F.pad(bag, (0, 0, 0, 2))[:2] for bag in model.bags()]))


def masked_softmax(scores, a, dim=1):
    return scores.masked_fill(a == 0, -torch.inf).softmax(dim).nan_to_num()


def symmetric_norm(m, a):
    scale = a.sum(1).rsqrt().nan_to_num(posinf=0)
    return scale[:, None] * a * scale


GRAPH_CASES = [
    (layer("y", "transpose", "graph"), lambda m, a: a.T),
    (layer("y", "identity", "graph"), lambda m, a: torch.eye(NODES)),
    (layer("y", "maximum", "graph", "reversed"), lambda m, a: a.maximum(a.T)),
    (layer("y", "minimum", "graph", "reversed"), lambda m, a: a.minimum(a.T)),
    (layer("y", "add", "graph", "reversed", beta=-2), lambda m, a: a - 2 * a.T),
    (layer("y", "mul", "graph", "reversed"), lambda m, a: a * a.T),
    (layer("y", "mul", "graph", factor=3), lambda m, a: 3 * a),
    (layer("y", "mul", "graph", factor=3, learn=True), lambda m, a: m["factor"] * a),
    (layer("y", "mul", "graph", "degree"), lambda m, a: a * a.sum(1, keepdim=True)),
    (layer("y", "softmax", "graph"), lambda m, a: masked_softmax(a, a)),
    (layer("y", "softmax", "graph", over="columns"), lambda m, a: masked_softmax(a, a, 0)),
    (layer("y", "degree_norm", "graph"), symmetric_norm),
    (layer("y", "degree_norm", "graph", mode="rows"), lambda m, a: F.normalize(a, p=1)),
    (layer("y", "dropout", "graph", rate=0.5), lambda m, a: a),
    (
        layer("y", "sampled_matmul", "graph", "user", "item"),
        lambda m, a: m.user @ m.item.T * (a > 0),
    ),
    (
        layer("y", "edge_scores", "graph", "item"),
        lambda m, a: (m.item @ m["target"].T + m["source"] @ m.item.T) * (a > 0),
    ),
]


@pytest.fixture
def graph(project):
    """Its nodes and its matrix, in which no edge leads to node 0."""
    rows = [{**row, "node": f"n{i}"} for i, row in enumerate(project.train_rows[:NODES])]
    a = torch.randint(1, 9, (NODES, NODES)) / 4 * (torch.rand(NODES, NODES) < 0.4)
    a[0] = 0
    edges = [
        {"source": f"n{j}", "target": f"n{i}", "weight": a[i, j].item()}
        for i, j in a.nonzero().tolist()
    ]
    write_csv("train.csv", rows)
    write_csv("edges.csv", edges)
    project.config["data"] = {"train": "train.csv", "graph": {"edges": "edges.csv", "node": "node"}}
    return rows, a


@pytest.mark.parametrize(
    ("config", "formula"), GRAPH_CASES, ids=[c["type"] for c, _ in GRAPH_CASES]
)
def test_sparse_layers(project, graph, config, formula):
    rows, a = graph
    around = [layer("reversed", "transpose", "graph"), layer("degree", "sum", "graph")]
    model = Trained(project, [*around, config, layer("z", "matmul", "y", "user")], rows)
    model.check(formula(model, a) @ model.user)


@pytest.mark.parametrize("mode", ["concat", "mean"])
def test_graph_attention_with_heads(project, graph, mode):
    rows, a = graph
    layers = [
        layer("heads", "split_heads", "user", heads=2),
        layer("y", "edge_scores", "graph", "heads"),
        layer("bent", "activation", "y", function="leaky_relu"),
        layer("weights", "softmax", "bent"),
        layer("gathered", "matmul", "weights", "heads"),
        layer("merged", "merge_heads", "gathered", mode=mode),
    ]
    model = Trained(project, layers, rows)
    heads = []
    for x, target, source in zip(
        model.user.split(2, 1), model["target"], model["source"], strict=True
    ):
        heads.append(masked_softmax(F.leaky_relu((x @ target)[:, None] + x @ source, 0.2), a) @ x)
    model.check(torch.cat(heads, 1) if mode == "concat" else sum(heads) / 2)


@pytest.mark.parametrize(
    ("config", "theirs", "names"),
    [
        ({"type": "gcn"}, lambda nn: nn.GCNConv(4, 3), {"lin.weight": "matrix", "bias": "bias"}),
        *(
            (
                {"type": "sage", "reduce": reduce},
                lambda nn, reduce=reduce: nn.SAGEConv(4, 3, reduce),
                {
                    "lin_l.weight": "neighbours.matrix",
                    "lin_l.bias": "bias",
                    "lin_r.weight": "own.matrix",
                },
            )
            for reduce in ("sum", "mean", "max", "min")
        ),
        *(
            (
                {"type": "gat", "heads": 2, "merge": merge, "attention_dropout": 0.5},
                lambda nn, merge=merge: nn.GATConv(4, 3, 2, merge == "concat"),
                {"lin.weight": "matrix", "att_src": "source", "att_dst": "target", "bias": "bias"},
            )
            for merge in ("concat", "mean")
        ),
    ],
)
def test_graph_layers_match_pytorch_geometric(project, graph, config, theirs, names):
    rows, a = graph
    settings = {"units": 3, "activation": "tanh", "dropout": 0.2}
    model = Trained(project, [layer("y", "", "graph", "user", **settings) | config], rows)
    reference = theirs(pytorch_geometric().nn).requires_grad_(False)
    for name, parameter in reference.named_parameters():
        parameter.copy_(model[names[name]].view_as(parameter))
    weights = [a[a != 0]] if config["type"] == "gcn" else []
    model.check(reference(model.user, a.nonzero().T.flip(0), *weights).tanh())


@pytest.mark.parametrize("padding", ["i0", "never seen"])
def test_a_padding_id_reads_as_zeros_and_is_left_out_of_its_bag(project, padding):
    project.config["tables"]["items"]["padding_id"] = padding
    project.train()
    run = sl.load("run")
    ids, vectors = run.table("items")
    assert not vectors[ids.index(padding)].any()
    bags = ["i1|i2", f"i1|{padding}|i2", "i1|i3|i2"]
    said = run.predict([{**project.test_rows[0], "seen": bag} for bag in bags])
    assert said[0].item() == pytest.approx(said[1].item(), abs=1e-6) != said[2].item()
