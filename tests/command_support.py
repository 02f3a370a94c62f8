"""Runs the `torchweld` command in this process."""

from typer.testing import CliRunner

from torchweld._cli.main import app


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def assert_one_line_error(result, message):
    assert result.exit_code == 1
    assert len(result.stderr.splitlines()) == 1
    assert message in result.stderr
