"""The check of the layout, which `make lint` runs on the project itself."""

import subprocess
import sys
from pathlib import Path

import pytest

CHECK = Path(__file__).resolve().parents[2] / "tools/check_layout.py"
SOUND = {
    "csrc/embedding/update/cpu/a.cpp": '#include "csrc/embedding/table/table.h"',
    "training/serve/a.cpp": '#include <sparseloom/ops.h>\n#include "training/io/tables/table.h"',
    "torch_ext/sparseloom/__init__.py": "from sparseloom._a import f",
    "torch_ext/sparseloom/_a.py": "from sparseloom import _b\ndef _own(x): x._own(ops._op)",
    "torch_ext/sparseloom/_b.py": "import torch",
    "torch_ext/sparseloom/_torch_private.py": "from torch._C import x",
}


def check(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return subprocess.run(
        [sys.executable, CHECK, root], capture_output=True, text=True, check=False
    )


def test_a_sound_layout_passes(tmp_path):
    assert check(tmp_path, SOUND).returncode == 0


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("csrc/core/cuda/a.cu", '#include "csrc/sparse/sum.h"', "may not include"),
        ("csrc/include/sparseloom/a.h", '#include "csrc/core/op.h"', "may not include"),
        ("training/model/a.cpp", '#include "training/train/loop.h"', "may not include"),
        ("training/cli/a.cpp", "#include <csrc/core/op.h>", "may not include"),
        ("training/elsewhere/a.cpp", "", "has no place"),
        ("torch_ext/sparseloom/_b.py", "import sparseloom", "import each other"),
        ("torch_ext/sparseloom/_b.py", "from torch.utils import _pytree", "belongs in"),
        ("torch_ext/sparseloom/_b.py", "tensor._version", "belongs in"),
    ],
)
def test_each_kind_of_fault_is_found(tmp_path, file, text, message):
    result = check(tmp_path, SOUND | {file: text})
    assert result.returncode == 1
    assert message in result.stderr
