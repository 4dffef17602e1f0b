"""Shows, compares and keeps the result files that `make bench` writes."""

import argparse
import sys
from pathlib import Path

from bench import docs, printing, result_file


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, count, purpose in (
        ("show", 1, "print a file's figures and targets"),
        ("compare", 2, "print two files side by side"),
        ("add", "+", "add runs to bench/results, and write the docs"),
    ):
        commands.add_parser(name, help=purpose).add_argument("files", nargs=count, type=Path, metavar="FILE")
    commands.add_parser("docs", help="write the docs' tables and plots").set_defaults(files=[])
    options = parser.parse_args()
    files = [result_file.read(file) for file in options.files]
    if options.command == "show":
        print(*printing.table(*files), *printing.targets(*files), sep="\n")
    elif options.command == "compare":
        print(*printing.comparison(*files), sep="\n")
    else:
        for results in files:
            print(result_file.add(results))
            for name in result_file.failed(results):
                print(f"{name} failed, and was not added", file=sys.stderr)
        for file in docs.update():
            print(file)


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
