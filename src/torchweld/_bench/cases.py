"""Every case by name, gathered from the `cases.py` beside each op. The contract tests run on all of them."""

import importlib
from pathlib import Path

from torchweld._core.case import Case

_PACKAGE = Path(__file__).parent.parent
_FILES = [*sorted(_PACKAGE.glob("_ops/*/*/cases.py")), _PACKAGE / "_transformer" / "cases.py"]
CASES: dict[str, Case] = {
    case.name: case
    for file in _FILES
    for case in importlib.import_module(".".join(file.relative_to(_PACKAGE.parent).with_suffix("").parts)).CASES
}
