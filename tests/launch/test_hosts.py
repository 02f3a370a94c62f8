"""The launcher's files and filters."""

import pytest
from command_support import assert_one_line_error, invoke

from torchweld._launch.hosts import read_hostfile, read_variables, select

pytestmark = pytest.mark.host
HOSTS = {"a": [0, 1, 2], "b": [0, 1], "c": [0, 1]}


def test_a_hostfile_as_people_save_it(tmp_path):
    path = tmp_path / "hostfile"
    path.write_bytes(b"\xef\xbb\xbf# the cluster\r\n\r\n  b.example\tslots=2  # new\r\nme@10.0.0.1 slots = 1")
    assert list(read_hostfile(path).items()) == [("b.example", [0, 1]), ("me@10.0.0.1", [0])]


@pytest.mark.parametrize("rest", ["max_slots=8", "max-slots=8 port=22", "gpu node"])
def test_what_follows_the_slots_is_ignored_as_deepspeed_does(rest, tmp_path):
    (tmp_path / "hostfile").write_text(f"n1 slots=4 {rest}")
    assert read_hostfile(tmp_path / "hostfile") == {"n1": [0, 1, 2, 3]}


def test_variables_are_unquoted_and_not_expanded(tmp_path):
    path = tmp_path / ".deepspeed_env"
    path.write_text("# note\nA=1=2\nexport B='x y'\r\n\nC=$(id)\nD=\n")
    assert read_variables(path) == {"A": "1=2", "B": "x y", "C": "$(id)", "D": ""}


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        (("", "", -1, -1), HOSTS),
        (("c@a:2,0", "", -1, -1), {"a": [2, 0], "c": [0, 1]}),
        (("", "a:1@b", -1, -1), {"a": [0, 2], "c": [0, 1]}),
        (("", "", 2, 1), {"a": [0], "b": [0]}),
    ],
)
def test_filters_keep_the_hostfiles_order(filters, expected):
    assert list(select(HOSTS, *filters).items()) == list(expected.items())


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a slots=1\n\nb 4", [], "line 3: expected 'name slots=N'"),
        ("a slots=1 b slots=1", [], "line 1"),
        ("a slots=1 024", [], "line 1"),
        ("a slots=2.5", [], "line 1"),
        ("a slots=0", [], "line 1"),
        ("a slots=99999", [], "from 1 to 1024"),
        ("-v slots=1", [], "line 1"),
        ("a slots=1\na slots=2", [], "line 2: a is listed twice"),
        ("# none", [], "lists no hosts"),
        ("a slots=2", ["--include", "b"], "'b', which is not one of the hosts"),
        ("a slots=2", ["--exclude", "a:2"], "slot '2' of a"),
        ("a slots=2", ["--exclude", "a"], "leaves no slots"),
        ("a slots=2", ["-i", "a", "--num_gpus", 1], "only one of"),
        ("a slots=2", ["--num_gpus", 3], "2 slots of a"),
        ("a slots=2", ["--num_nodes", 2], "the 1 hosts"),
        (None, [], "cannot read"),
    ],
)
def test_bad_input_is_named(tmp_path, text, options, message):
    if text is not None:
        (tmp_path / "hostfile").write_text(text)
    assert_one_line_error(invoke("launch", "-H", tmp_path / "hostfile", *options, __file__), message)


def test_a_missing_script_is_named():
    assert_one_line_error(invoke("launch", "absent.py"), "there is no script absent.py")
