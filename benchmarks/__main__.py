"""Time bench beside its rivals: python -m benchmarks [GROUP ...]"""

import argparse
import re
from importlib import import_module
from pathlib import Path

from bench.engine.assembly import choose_device
from bench.engine.process import keep_freed_memory
from benchmarks.setting import Setting

GROUPS = ("training", "own_code", "noise", "products", "probes", "warm_start", "interfaces", "scaling", "study")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"of {', '.join(GROUPS)}; by default all but study")
    parser.add_argument(
        "--only",
        default="",
        metavar="PATTERN",
        help="only the rows whose name matches, as 'GPT|Lion'; own_code, warm_start and study run whole",
    )
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda"])
    parser.add_argument("--root", help="torchvision's folder, if Fashion-MNIST is there already")
    parser.add_argument("--path", action="append", default=[], metavar="DATASET=PATH", help="a local copy")
    parser.add_argument("--study", type=Path, help="a finished study=paper, whose runs the study group counts")
    parser.add_argument("--study-seconds", type=float, help="how long that study took")
    given = parser.parse_args()
    if unknown := set(given.groups) - set(GROUPS):
        parser.error(f"no group {unknown.pop()}")
    if "study" in given.groups and not (given.study and given.study_seconds):
        parser.error("the study group needs --study and --study-seconds")
    try:
        re.compile(given.only)
    except re.error as error:
        parser.error(f"--only is no regular expression: {error}")
    keep_freed_memory()  # for the rivals too
    paths = dict(entry.split("=", 1) for entry in given.path)
    setting = Setting(choose_device(given.device), given.root, paths, given.study, given.study_seconds, given.only)
    print(f"{setting.describe()}\n\n| Work | Ours | Rival | Theirs | Theirs ÷ ours | |\n|---|---|---|---|---|---|")
    for group in given.groups or GROUPS[:-1]:
        for row in import_module(f"benchmarks.{group}").rows(setting):
            print(row.markdown(), flush=True)


if __name__ == "__main__":
    main()
