"""Checks that includes and imports point one way, and that torch's private names have one home."""

import ast
import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

PUBLIC = "csrc/include"
# A folder may include the public headers, and the folders before it in its own list.
LIBRARY = [
    PUBLIC,
    "csrc/core",
    "csrc/sparse",
    "csrc/embedding/optimizers",
    "csrc/embedding/table",
    "csrc/embedding/lookup",
    "csrc/embedding/update",
    "csrc/embedding/sharding",
    "csrc/embedding/module",
]
TRAINER = [
    "training/config",
    "training/io/values",
    "training/io/storage",
    "training/io/tables",
    "training/data/values",
    "training/data",
    "training/model",
    "training/model/objectives",
    "training/model/layers",
    "training/serve",
    "training/train/report",
    "training/train",
    "training/init",
    "training/cli",
]
PRIVATE_INCLUDE = re.compile(r'#include (?:"|<(?=csrc/|training/))(.+?)[">]')
PACKAGE = "torch_ext/sparseloom"
HOME_OF_PRIVATE_NAMES = "_torch_private"


def folder_of(path: str) -> str | None:
    known = [folder for folder in LIBRARY + TRAINER if path.startswith(f"{folder}/")]
    return max(known, key=len, default=None)


def include_faults(root: Path) -> Iterator[str]:
    for top, order in (("csrc", LIBRARY), ("training", TRAINER)):
        for file in sorted((root / top).rglob("*.[hc]*")):
            path = file.relative_to(root).as_posix()
            if (folder := folder_of(path)) is None:
                yield f"{path}: its folder has no place in tools/check_layout.py"
                continue
            allowed = order[: order.index(folder) + 1]
            for included in PRIVATE_INCLUDE.findall(file.read_text()):
                if ".." in included or folder_of(included) not in allowed:
                    yield f"{path}: {folder} may not include {included}"


def imports_of(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def cycle_faults(modules: dict[str, ast.AST]) -> Iterator[str]:
    def module_of(name: str) -> str:
        """The innermost of ours that has this dotted name."""
        return name if name in modules else module_of(name.rpartition(".")[0])

    graph = {
        module: {module_of(name) for name in imports_of(tree) if name.startswith("sparseloom")}
        for module, tree in modules.items()
    }
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"these modules import each other: {' <- '.join(error.args[1])}"


def is_private(name: str) -> bool:
    return name.startswith("_") and not name.endswith("__")


def private_name_faults(modules: dict[str, ast.AST]) -> Iterator[str]:
    """A private attribute that neither the package nor its ops define is taken to be torch's."""
    ours = set()
    for node in (node for tree in modules.values() for node in ast.walk(tree)):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Attribute(_, name, ast.Store()):
                ours.add(name)
    for module, tree in modules.items():
        if module.endswith(HOME_OF_PRIVATE_NAMES):
            continue
        found = [
            name
            for name in imports_of(tree)
            if name.startswith("torch.") and any(map(is_private, name.split(".")))
        ]
        for node in ast.walk(tree):
            match node:
                case ast.Attribute(owner, name) if is_private(name) and name not in ours:
                    found += [] if ast.unparse(owner) == "ops" else [ast.unparse(node)]
        yield from (f"{module}: {name} belongs in {HOME_OF_PRIVATE_NAMES}.py" for name in found)


def faults(root: Path) -> list[str]:
    package = root / PACKAGE
    modules: dict[str, ast.AST] = {}
    for file in sorted(package.rglob("*.py")):
        name = ".".join(file.relative_to(package.parent).with_suffix("").parts)
        modules[name.removesuffix(".__init__")] = ast.parse(file.read_text())
    return [*include_faults(root), *cycle_faults(modules), *private_name_faults(modules)]


if __name__ == "__main__":
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).resolve().parents[1]
    sys.exit("\n".join(faults(root)) or None)
