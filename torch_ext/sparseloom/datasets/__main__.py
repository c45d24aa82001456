import argparse
import sys

from sparseloom.datasets import DATASETS, fetch


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m sparseloom.datasets", description="Writes example data as CSV files."
    )
    parser.add_argument("names", nargs="+", choices=list(DATASETS))
    parser.add_argument("--root", default="data", help="gets a folder for each (default: data)")
    arguments = parser.parse_args()
    for name in arguments.names:
        try:
            folder = fetch(name, arguments.root)
        except OSError as error:
            sys.exit(f"sparseloom: {error}")
        files = ", ".join(sorted(file.name for file in folder.glob("*.csv")))
        print(
            f"{DATASETS[name].__doc__}\n{folder} has {files or 'no CSV; remove it to start again'}"
        )


if __name__ == "__main__":
    main()
