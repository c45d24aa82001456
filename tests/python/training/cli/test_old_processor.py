import json
import platform
import shutil
import subprocess

import pytest

from trainer_support import EXECUTABLE, layer


@pytest.mark.slow
@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64"
)
def test_the_same_binaries_train_without_avx(project):
    project.config["features"]["seen"]["pooled"] = False
    project.config["model"] = [
        layer("taste", "attention", "item", "seen"),
        layer("pairs", "interaction", "user", "item", "taste"),
        layer("x", "concat", "user", "item", "pairs", "price"),
        layer("score", "mlp", "x", units=[16, 1]),
    ]
    native = project.train(threads=1)
    command = ["qemu-x86_64", "-cpu", "Nehalem", EXECUTABLE, "train", "config.json", "--out=old"]
    result = subprocess.run([*command, "--set=train.threads=1"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["test"] == pytest.approx(native["test"], abs=0.01)
