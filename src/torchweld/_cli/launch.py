"""`torchweld launch`. Its options are spelled as DeepSpeed's are."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import torch
import typer

from torchweld._cli.output import fail
from torchweld._launch.cluster import Cluster, Program, exported_variables
from torchweld._launch.hosts import MOST_SLOTS, Hosts, LaunchError, read_hostfile, select

_DEFAULT_HOSTFILE = Path("/job/hostfile")
_FILTER = "HOST[:SLOT,...]@..."


def _hosts(hostfile: Path | None, gpus: int) -> Hosts:
    if hostfile is not None or _DEFAULT_HOSTFILE.exists():
        return read_hostfile(hostfile or _DEFAULT_HOSTFILE)
    return {"localhost": list(range(torch.cuda.device_count() or max(gpus, 1)))}


def _exit_by_signal(number: int, _frame: object) -> None:
    sys.exit(128 + number)


def launch(
    command: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGUMENT]...", show_default=False)],
    hostfile: Annotated[
        Path | None,
        typer.Option(
            "--hostfile", "-H", help="Lines of 'name slots=N'.", show_default="/job/hostfile, else this machine"
        ),
    ] = None,
    include: Annotated[str, typer.Option("--include", "-i", metavar=_FILTER, help="Use only these.")] = "",
    exclude: Annotated[str, typer.Option("--exclude", "-e", metavar=_FILTER, help="Use all but these.")] = "",
    num_nodes: Annotated[int, typer.Option("--num_nodes", help="Use the first hosts.", show_default="all")] = -1,
    num_gpus: Annotated[
        int, typer.Option("--num_gpus", max=MOST_SLOTS, help="Use each host's first slots.", show_default="all")
    ] = -1,
    master_addr: Annotated[str, typer.Option("--master_addr", show_default="the first host's address")] = "",
    master_port: Annotated[int, typer.Option("--master_port", min=1, max=65535)] = 29500,
    module: Annotated[bool, typer.Option("--module", help="SCRIPT is a module, as for python -m.")] = False,
    no_python: Annotated[bool, typer.Option("--no_python", help="SCRIPT is a program of its own.")] = False,
    no_local_rank: Annotated[bool, typer.Option("--no_local_rank", help="Do not pass --local_rank.")] = False,
    each_host: Annotated[bool, typer.Option("--each_host", help="Run a plain command once on each host.")] = False,
    ssh_port: Annotated[int | None, typer.Option("--ssh_port", min=1, max=65535)] = None,
    ssh_config: Annotated[Path | None, typer.Option("--ssh_config", help="In place of ~/.ssh/config.")] = None,
) -> None:
    """Run a script on every GPU of one or more machines."""
    if module + no_python + each_host > 1:
        fail("use only one of --module, --no_python and --each_host")
    if not (module or no_python or each_host or Path(command[0]).exists()):
        fail(f"there is no script {command[0]}; for a module give --module, and for a program --no_python")
    python = [] if no_python else [sys.executable, "-u", *["-m"] * module]
    ssh_options = [*["-p", str(ssh_port)] * bool(ssh_port), *["-F", str(ssh_config)] * bool(ssh_config)]
    # SIGINT too, which a script's background job inherits as ignored.
    before = {number: signal.signal(number, _exit_by_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        hosts = select(_hosts(hostfile, num_gpus), include, exclude, num_nodes, num_gpus)
        cluster = Cluster(hosts, exported_variables(), ssh_options)
        if each_host:
            failures = cluster.run_everywhere(command)
        else:
            program = Program([*python, command[0]], command[1:], not no_local_rank)
            failures = cluster.train(program, master_addr, master_port)
    except LaunchError as error:
        fail(error)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    for host, code in failures.items():
        typer.echo(f"error: {host} ended with exit code {code}", err=True)
    if failures:
        raise typer.Exit(max(code if code > 0 else 128 - code for code in failures.values()))
