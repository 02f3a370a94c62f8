"""`torchweld chart`."""

import json
import sys
from xml.etree import ElementTree

import pytest
from command_support import assert_one_line_error, invoke
from support import ROOT

pytest.importorskip("matplotlib")

from torchweld._bench import chart, step_chart

pytestmark = pytest.mark.host

TIMES = "\N{MULTIPLICATION SIGN}"
CASES = {
    "win": {"clock": "kernel", "us": {"torchweld": 10, "eager": 40, "compile": 20, "floor": 9}},
    "loss": {"clock": "wall", "us": {"torchweld": 10, "eager": 30, "cudnn": 5, "torchweld-no-graph": 1}},
    "$tie$ <b>": {"clock": "kernel", "us": {"torchweld": 1000, "liger": 1001}},
    "alone": {"clock": "kernel", "us": {"torchweld": 10, "floor": 9}},
}


def report(cases=CASES):
    return json.dumps({"device": "Card®", "versions": {"torch": "2.11"}, "cases": cases}, ensure_ascii=False)


def with_times(**times):
    return report({"odd": {"clock": "wall", "us": times}})


def texts(svg):
    return [text.text for text in ElementTree.parse(svg).iterfind(".//{*}text")]


@pytest.fixture
def file(tmp_path):
    (tmp_path / "report.json").write_text(report(), encoding="utf-8")
    return tmp_path / "report.json"


def test_it_shows_wins_losses_and_cases_with_no_peer(file):
    assert invoke("chart", file, file.with_suffix(".svg")).exit_code == 0
    assert set(texts(file.with_suffix(".svg"))) >= {
        "Wall time: behind in 1. Kernel time: ahead in 1, level in 1.",
        "Card®, torch 2.11. No peer: alone",
        f"2.00{TIMES} compile",
        f"0.50{TIMES} cudnn",
        "$tie$ <b>",
    }


def test_a_bar_ends_at_the_fastest_peer_and_every_peer_has_a_mark(file):
    (axes,) = chart.draw(chart.read_report(file)).axes
    rows = [label.get_text() for label in axes.get_yticklabels()]
    assert rows == ["Wall time", "loss", "Kernel time", "win", "$tie$ <b>"]
    ends = {rows[round(bar.get_center()[1])]: bar.get_x() + bar.get_width() for bar in axes.patches[1:]}
    assert ends == pytest.approx({"loss": 0.5, "win": 2, "$tie$ <b>": 1.001})
    marks = {(rows[line.get_ydata()[0]], line.get_xdata()[0]) for line in axes.lines[1:]}
    assert marks == {("loss", 3), ("loss", 0.5), ("win", 4), ("win", 2), ("$tie$ <b>", 1.001)}


@pytest.mark.parametrize(("name", "start"), [("chart.PNG", b"\x89PNG"), ("chart.pdf", b"%PDF")])
def test_the_name_chooses_the_format(file, name, start):
    assert invoke("chart", file, file.with_name(name)).exit_code == 0
    assert file.with_name(name).read_bytes().startswith(start)


def test_whole_steps_are_drawn_against_eager_torch_and_labelled_against_the_fastest_peer(file):
    assert_one_line_error(invoke("chart", "--steps", file, file.with_suffix(".svg")), "no whole step")
    times = {"torchweld": 10, "eager": 40, "compile": 20, "liger": 8, "torchweld-uncaptured": 1}
    file.write_text(report(CASES | {"step-one": {"clock": "wall", "us": times}}), encoding="utf-8")
    (axes,) = step_chart.draw(chart.read_report(file)).axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["one"]
    assert [bar.get_height() for bar in axes.patches] == pytest.approx([1, 2, 5, 4])
    assert [text.get_text() for text in axes.texts] == ["", "", "", f"0.80{TIMES}"]


@pytest.mark.parametrize(("name", "options"), [("speed.svg", ""), ("steps.svg", "--steps")])
def test_the_manuals_charts_are_those_of_the_recorded_run(tmp_path, name, options):
    recorded = ROOT / "benchmarks" / "h200.json"
    assert invoke("chart", *options.split(), recorded, tmp_path / name).exit_code == 0
    drawn, cases = texts(tmp_path / name), json.loads(recorded.read_bytes())["cases"]
    wanted = [case.removeprefix("step-") for case in cases if case.startswith("step-") or not options]
    assert [case for case in wanted if case not in " ".join(drawn)] == []
    assert texts(ROOT / "docs" / name) == drawn, f"run: torchweld chart {options} benchmarks/h200.json docs/{name}"


def test_the_order_of_keys_does_not_change_the_picture(file):
    times = {"torchweld": 1, "eager": 2, "compile": 2}
    pictures = []
    for order in (list, reversed):
        entry = {"clock": "wall", "us": dict(order(times.items()))}
        file.write_text(report(dict.fromkeys(order("ab"), entry)), encoding="utf-8")
        pictures.append(chart.render(chart.read_report(file), "svg"))
    assert pictures[0] == pictures[1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_saved_on_windows_reads_the_same(file, encoding):
    clean = chart.read_report(file)
    file.write_text(report() + "\n", encoding=encoding, newline="\r\n")
    assert chart.read_report(file) == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is not JSON"),
        (report()[:-20], "it is not JSON"),
        (b"\x89PNG\r\n", "it is not JSON"),
        ("[1, 2]", "it has no 'cases' object"),
        ('{"cases": {}}', "it has no 'device' string"),
        (report({"odd": []}), "case 'odd' has no 'us' object"),
        (report({"odd": {"clock": "cpu", "us": {}}}), "must be 'wall' or 'kernel', got 'cpu'"),
        (with_times(eager=1), "the time of 'torchweld' in case 'odd' must be a positive number"),
        (with_times(torchweld=0, eager=1), "must be a positive number, got 0"),
        (with_times(torchweld=1, eager="1,5"), "must be a positive number, got '1,5'"),
        (with_times(torchweld=1, eager=float("nan")), "must be a positive number, got nan"),
        (with_times(torchweld=1), "no case that was timed beside a peer"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_another_file_is_refused_and_the_old_picture_stays(file, content, message):
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    picture = file.with_suffix(".svg")
    picture.write_text("old")
    assert_one_line_error(invoke("chart", file, picture), message)
    assert picture.read_text() == "old"


def test_bad_paths_and_a_missing_matplotlib_are_named(file, monkeypatch):
    picture = file.with_suffix(".svg")
    assert_one_line_error(invoke("chart", file.with_name("absent.json"), picture), "absent.json")
    assert_one_line_error(invoke("chart", file, file.parent / "absent" / "chart.svg"), "No such file")
    assert_one_line_error(invoke("chart", picture, file), "must end in one of .svg, .png, .pdf")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert_one_line_error(invoke("chart", file, picture), "pip install matplotlib")
