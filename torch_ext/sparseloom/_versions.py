"""Whether the installed torch and pyarrow are those that the binaries were built for.

The ``sparseloom`` command runs this file too, so it imports neither them nor the package.
"""

import json
from importlib.util import find_spec
from pathlib import Path

BUILT_FOR = Path(__file__).parent / "lib" / "built_for.json"


def _built_for(name: str) -> str:
    return json.loads(BUILT_FOR.read_text())[name]


def _mismatch(wanted: str, found: str, fix: str) -> str:
    return (
        f"sparseloom was built for {wanted} but {found} is installed: {fix}, or rebuild it "
        "with `make build` or `pip install --no-build-isolation --force-reinstall --no-deps .`."
    )


def torch_mismatch(version: str, cuda: str | None) -> str | None:
    wanted, wanted_cuda = _built_for("torch"), _built_for("cuda")
    if version.split(".")[:2] != wanted.split("."):
        fix = f"run `pip install 'torch=={wanted}.*'`"
        return _mismatch(f"torch {wanted}", f"torch {version}", fix)
    if wanted_cuda and wanted_cuda != (cuda or "").split(".")[0]:
        found = f"a torch with CUDA {cuda}" if cuda else "a torch without CUDA"
        return _mismatch(f"torch {wanted} with CUDA {wanted_cuda}", found, "install that torch")
    return None


def pyarrow_mismatch() -> str | None:
    wanted, spec = _built_for("pyarrow"), find_spec("pyarrow")
    libraries = Path(spec.origin).parent.glob("libarrow.so.*00") if spec and spec.origin else ()
    found = next((library.suffix[1:-2] for library in libraries), None)
    if wanted in ("", found):
        return None
    fix = f"run `pip install 'pyarrow=={wanted}.*'`"
    return _mismatch(f"pyarrow {wanted}", f"pyarrow {found}" if found else "no wheel of it", fix)
