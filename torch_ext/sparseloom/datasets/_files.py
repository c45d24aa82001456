import csv
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def package(requirement: str, sha256: str) -> Iterator[Path]:
    """A temporary folder with the files of a package from pip's index. Nothing imports it."""
    with TemporaryDirectory() as folder:
        pinned = Path(folder, "requirements.txt")
        pinned.write_text(f"{requirement} --hash=sha256:{sha256}")
        flags = "--quiet", "--no-deps", "--no-compile", "--ignore-requires-python"
        command = [sys.executable, "-m", "pip", "install", *flags, "--target", folder]
        result = subprocess.run([*command, "-r", pinned], capture_output=True, text=True)
        if result.returncode != 0:
            raise OSError(f"pip could not fetch {requirement}:\n{result.stderr}")
        yield Path(folder)


def write_csv(file: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with file.open("w", newline="", encoding="utf-8") as output:
        writer = csv.writer(output, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(rows)
