"""What a release promises: its interface, and files that it wrote.

Run this with a version, as in `python released.py 0.1`, to add a folder to tests/releases. Then
cut its interface.txt down to what the user docs show, and write its interface.cpp by hand. The
stored files of the folders that are there must never change.
"""

import inspect
import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch

import sparseloom as sl
from embedding_support import OPTIMIZERS
from support import ROOT
from trainer_support import EXECUTABLE, click_config, clicks, write_csv

RELEASES = ROOT / "tests" / "releases"


def trainer(*arguments):
    return subprocess.run([EXECUTABLE, *arguments], check=True, capture_output=True, text=True)


def python_facts(name, value):
    """Each holds on if arguments with defaults are added."""
    yield name
    if inspect.isclass(value) or inspect.ismodule(value):
        members = value.__all__ if inspect.ismodule(value) else vars(value)
        for member in members:
            is_operator = re.fullmatch("__(init|len|neg|r?(add|sub|mul|matmul))__", member)
            if is_operator or not member.startswith("_"):
                yield from python_facts(f"{name}.{member}", getattr(value, member))
    elif inspect.isfunction(value):
        parameters = inspect.signature(value).parameters.values()
        required = [p.name for p in parameters if p.default is p.empty and "*" not in str(p)[0]]
        yield f"{name} requires ({', '.join(required)})"
        for position, parameter in enumerate(parameters):
            if parameter.default is not parameter.empty:
                place = "*" if parameter.kind is parameter.KEYWORD_ONLY else position
                yield f"{name} takes {place}: {parameter.name}={parameter.default!r}"


def command_facts():
    for command in re.findall(r"^  (\w+) ", trainer("--help").stdout, re.MULTILINE):
        yield f"sparseloom {command}"
        for flag in re.findall(r"^  (--[\w-]+)", trainer(command, "--help").stdout, re.MULTILINE):
            yield f"sparseloom {command} {flag}"


def config_facts(schema, path="config"):
    """Keys and choices. A test of the trainer keeps the schema true."""
    if isinstance(schema, list):
        for each in schema:
            yield from config_facts(each, path)
    elif isinstance(schema, dict):
        for choice in schema.get("enum", [schema["const"]] if "const" in schema else []):
            yield f"{path} = {json.dumps(choice)}"
        for keyword, value in schema.items():
            if keyword in ("properties", "$defs"):
                for key, inner in value.items():
                    yield f"{path}.{key}"
                    yield from config_facts(inner, f"{path}.{key}")
            else:
                yield from config_facts(value, path)


def interface():
    optimizers = [getattr(sl.optim, name) for name in sl.optim.__all__ if name != "Optimizer"]
    return {
        *python_facts("sl", sl),
        *(
            f"sl.optim.{kind.__name__} takes {argument}={default!r}"
            for kind in optimizers
            for argument, default in kind()._arguments.items()
        ),
        *command_facts(),
        *config_facts(json.loads((ROOT / "configs" / "schema.json").read_text())),
    }


def op_schemas():
    schemas = torch._C._jit_get_all_schemas()
    return {s.name: s for s in schemas if re.match("sparseloom::(?!_)", s.name)}


def embedding(mapped_file):
    """A table for each optimizer and of each kind."""
    kinds = [
        *({"optimizer": optimizer} for optimizer in OPTIMIZERS),
        {"dtype": torch.bfloat16},
        {"hashed": True},
        {"dynamic": True, "admit_after": 2, "capacity": 4},
        {"path": mapped_file},
    ]
    tables = [sl.TableConfig(8, 3, name=f"t{i}", **kind) for i, kind in enumerate(kinds)]
    return sl.Embedding({t.name: sl.FeatureConfig(t) for t in tables}, sl.optim.Adagrad(0.1))


def train_embedding(module, ids):
    activations = module(dict.fromkeys(module.features, torch.tensor(ids)))
    sum((rows - 1).square().sum() for rows in activations.values()).backward()
    module.apply_gradients()
    with torch.no_grad():
        return module(dict.fromkeys(module.features, torch.arange(8)))


def freeze_library(folder):
    torch.manual_seed(0)
    module = embedding(folder / "table.safetensors")
    train_embedding(module, [0, 0, 1, 1, 2, 3, 3, 4])
    torch.save(module.state_dict(), folder / "state_dict.pt")
    torch.save(module, folder / "module.pt")
    table = (folder / "table.safetensors").read_bytes()
    expected = train_embedding(module, [0, 2, 5, 5, 6, 6, 7])
    (folder / "table.safetensors").write_bytes(table)
    dense = torch.tensor([[1.0, 0, 2], [0, 0, 3]])
    torch.save(
        {"activations": expected, "matrix": sl.CSR.from_dense(dense), "dense": dense},
        folder / "expected.pt",
    )


def untidy_clicks(count, seed):
    """With the spellings that a run must go on reading as it was trained to."""
    pick = random.Random(seed).choice
    return [
        {
            "user": ["7", "7.0", "8.0", "9", "NA", "Zoë"][i % 6],
            "item": pick(["1", "1.00", "2.50", "None", ""]),
            "seen": pick(["1|NA", "2.50", "-", "1.0|1"]),
            "price": pick([0.7, 0.8, 1.5, "?"]),
            "at": 1_700_000_000_000 + 3_600_001 * i,
            "local": f"2024-01-0{pick('123')}T{pick(['01', '23'])}:00+05:00",
            "weight": pick([0, 1, 2]),
            "clicked": pick(["Y", "T", "NULL"] if i % 2 else ["N", "F", "no"]),
        }
        for i in range(count)
    ]


def untidy_config():
    config = click_config()
    config["data"].update(time="at", weight="weight", skip_unlabeled=True)
    config["tables"].update(hashed={"dim": 4, "hash_buckets": 16}, others={"dim": 4})
    config["features"].update(
        hashed={"column": "user", "table": "hashed"},
        past={"type": "history", "column": "item", "user": "user", "table": "items"},
        local={"type": "date", "table": "others"},
        band={"type": "buckets", "column": "price", "table": "others"},
    )
    config["model"][0]["inputs"] = list(config["features"])
    return config


def freeze_run(folder, ranks=1, rows=clicks, configure=click_config):
    """Made in /tmp/example, since a run records where its data was."""
    origin = Path("/tmp/example")
    origin.mkdir()
    os.chdir(origin)
    write_csv("train.csv", rows(200, seed=0))
    write_csv("test.csv", rows(40, seed=1))
    config = configure()
    launcher = [EXECUTABLE]
    if ranks > 1:
        config["tables"]["users"]["placement"] = "rows"
        options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        launcher = [sys.executable, "-m", "torch.distributed.run", *options, "-m", "sparseloom"]
    Path("config.json").write_text(json.dumps(config, indent=1) + "\n")
    subprocess.run([*launcher, "train", "config.json", "--out=run"], check=True)
    trainer("predict", "run", "--data", "test.csv", "--output", "predictions.csv")
    shutil.copytree(
        origin,
        folder,
        ignore=shutil.ignore_patterns("cache", "*.html", "*.previous.*"),
        dirs_exist_ok=True,
    )
    resumed = trainer("train", "config.json", "--out", "run", "--resume", "--set=train.epochs=5")
    (folder / "metrics_after_5_epochs.json").write_text(resumed.stdout)
    shutil.rmtree(origin)


if __name__ == "__main__":
    release = RELEASES / sys.argv[1]
    release.mkdir(parents=True)
    (release / "interface.txt").write_text("".join(f"{fact}\n" for fact in sorted(interface())))
    (release / "ops.txt").write_text("".join(f"{s}\n" for _, s in sorted(op_schemas().items())))
    freeze_library(release)
    freeze_run(release)
    freeze_run(release / "sharded", ranks=2)
    freeze_run(release / "untidy", rows=untidy_clicks, configure=untidy_config)
