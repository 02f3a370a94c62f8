"""The Python of the README and the manual runs as it is printed, and the reference covers every public module.

A page's snippets continue from the first one of the start page. `<!-- needs: gpu -->` on the line before one sends it
to a test that has a GPU, and likewise `ranks` and `apex`. One with a `title` is a quotation from that file.
"""

import contextlib
import os
import pkgutil
import re
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch.distributed as dist
from rank_support import on_ranks
from support import ROOT, user_environment

import torchweld

PAGES = {str(file.relative_to(ROOT)): file for file in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}
START = "docs/index.md"
FENCE = re.compile(r'^(?:<!-- needs: (\w+) -->\n)?```(\w+)(?: title="(.+?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)


class Snippet(NamedTuple):
    needs: str | None
    quoted_file: str | None
    line: int
    source: str


def snippets(page, language="python"):
    text = PAGES[page].read_text(encoding="utf-8")
    matches = [match for match in FENCE.finditer(text) if match[2] == language]
    return [Snippet(match[1], match[3], text.count("\n", 0, match.start(4)), match[4]) for match in matches]


def program(page, needs):
    """The page's snippets that can run with what they need, each on its own line of the page for tracebacks."""
    chosen = [(page, snippet) for snippet in snippets(page) if snippet.needs in (None, needs)]
    start = [] if page in ("README.md", START) else [(START, snippets(START)[0])]
    return [("\n" * part.line + part.source, PAGES[name]) for name, part in start + chosen if not part.quoted_file]


def pages_that_need(needs):
    return [page for page in PAGES if any(part.needs == needs and not part.quoted_file for part in snippets(page))]


def run(page, needs=None):
    names = {"__name__": "__main__"}
    for source, file in program(page, needs):
        exec(compile(source, file, "exec"), names)
    return names


@pytest.fixture(autouse=True)
def _as_a_user(tmp_path, monkeypatch, _fresh_state):
    monkeypatch.delenv("TORCHWELD_BACKEND")
    monkeypatch.chdir(tmp_path)
    yield
    for name in [name for name in sys.modules if name.startswith("dlrm.")]:
        del sys.modules[name]


def test_no_snippet_is_left_out():
    for page, file in PAGES.items():
        text = file.read_text(encoding="utf-8")
        assert len(re.findall(r"(?:```|~~~) ?py", text, re.IGNORECASE)) == len(snippets(page)), page
        assert {snippet.needs for snippet in snippets(page)} <= {None, "gpu", "ranks", "apex"}, page


@pytest.mark.parametrize("page", pages_that_need(None))
def test_snippets_run(page):
    run(page)


@pytest.mark.gpu
@pytest.mark.parametrize("page", pages_that_need("gpu"))
def test_snippets_run_on_a_gpu(page):
    run(page, "gpu")


@pytest.mark.parametrize("page", pages_that_need("ranks"))
@on_ranks(4)  # The snippets use the default group.
def test_snippets_run_on_ranks(group, page, tmp_path):
    with contextlib.chdir(tmp_path):
        run(page, "ranks")
        dist.barrier()


@pytest.mark.parametrize("page", pages_that_need("apex"))
def test_snippets_run_with_apex(page):
    """In a process of its own, since an importable apex changes what other libraries do."""
    path = os.pathsep.join([str(ROOT / "apex-compat" / "src"), *sys.path])
    script = "".join(source for source, _ in program(page, "apex"))
    result = subprocess.run([sys.executable, "-c", script], env=user_environment(PYTHONPATH=path), capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


def test_the_first_loop_learns():
    assert run(START)["loss"] < 1


def test_the_printed_layout_is_the_one_shown(capsys):
    run("docs/blocksparse.md")
    (shown,) = snippets("docs/blocksparse.md", "text")
    assert capsys.readouterr().out.split() == shown.source.split()


def test_quotations_are_in_their_files():
    quotations = [snippet for page in PAGES for snippet in snippets(page) if snippet.quoted_file]
    assert quotations
    for snippet in quotations:
        assert snippet.source in (ROOT / snippet.quoted_file).read_text(encoding="utf-8")


def test_every_public_module_has_a_reference_page():
    modules = {module.name for module in pkgutil.walk_packages(torchweld.__path__, "torchweld.")}
    public = {"torchweld", *(name for name in modules if "._" not in name)} - {"torchweld.compat"}
    text = "".join(file.read_text(encoding="utf-8") for file in PAGES.values())
    assert set(re.findall(r"^::: (\S+)", text, re.MULTILINE)) == public
