"""Writes the manual's table of architectures, from what ran.

pytest -n auto tests/accelerate/test_architectures.py --junitxml results.xml
python tests/accelerate/architecture_table.py results.xml
"""

import collections
import sys
from pathlib import Path
from xml.etree import ElementTree

from architectures import ARCHITECTURES

PAGE = Path(__file__).parents[2] / "docs" / "architectures.md"
COLUMNS = "From", "Left to torch in its layers", "Packed", "Replayed"


def main(results):
    rows = collections.defaultdict(dict)
    for case in ElementTree.parse(results).iter("testcase"):
        found = {entry.get("name"): entry.get("value") for entry in case.iter("property")}
        if case.find("failure") is None:
            rows[found.get("Architecture")] |= found
    lines = [f"| {name} | {' | '.join(rows[name][column] for column in COLUMNS)} |\n" for name in ARCHITECTURES]
    head = f"| Architecture | {' | '.join(COLUMNS)} |\n|{'---|' * (1 + len(COLUMNS))}\n"
    PAGE.write_text(PAGE.read_text().partition("| Architecture |")[0] + head + "".join(lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
