"""Writes the dashboards' JSON beside this file. With --check, only says whether it is up to date."""

import argparse
import json
import sys
from pathlib import Path

from generator import compilation, fleet, goodput, itself, job, ranks
from grafana_foundation_sdk.cog.encoder import JSONEncoder


def rendered() -> dict[str, str]:
    boards = [module.build() for module in (fleet, job, ranks, compilation, itself)]
    boards += [goodput.of_one_run(), goodput.of_fleet()]
    return {f"{each.uid}.json": json.dumps(each, cls=JSONEncoder, indent=1, sort_keys=True) + "\n" for each in boards}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="exit with 1 if the files differ from what is generated")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent, help="where the files are")
    arguments = parser.parse_args()
    wanted = rendered()
    if not arguments.folder.is_dir():
        parser.error(f"{arguments.folder} is not a folder")
    if not arguments.check:
        for name, text in wanted.items():
            (arguments.folder / name).write_text(text)
        return 0
    found = {path.name: path.read_text() for path in arguments.folder.glob("*.json")}
    drifted = sorted(name for name in wanted | found if wanted.get(name) != found.get(name))
    for name in drifted:
        print(f"{name} is out of date: run `make dashboards`" if name in wanted else f"{name} is not generated")
    return 1 if drifted else 0


if __name__ == "__main__":
    sys.exit(main())
