"""DeepSpeed's hostfile, its filters and its file of variables."""

import re
from pathlib import Path

from torchweld._core.files import read_text

Hosts = dict[str, list[int]]  # Each host's slots, in the order of the ranks.

MOST_SLOTS, _MOST_MIB = 1024, 4
# DeepSpeed ignores what follows the slots, such as MPI's `max_slots=8`. More digits or slots there are a mistake.
_HOST_LINE = re.compile(
    r"([\w\[][\w.:@%\[\]-]*)\s+slots\s*=\s*([0-9]{1,9})(?:[\s,;]+(?![\d\s,;]|(?:.*\s)?slots\s*=).*)?"
)
_VARIABLE_LINE = re.compile(r"(?:export\s+)?([A-Za-z_][A-Za-z0-9_]*)\s*=\s*([^\0]*)")


class LaunchError(Exception):
    """The job cannot start. The message is one line that says why."""


def _lines(path: Path) -> list[tuple[int, str]]:
    """Numbered, without blank lines and comments."""
    lines = enumerate(map(str.strip, read_text(path, _MOST_MIB, LaunchError).split("\n")), 1)
    return [(number, line) for number, line in lines if line and not line.startswith("#")]


def read_hostfile(path: Path) -> Hosts:
    hosts: Hosts = {}
    for number, line in _lines(path):
        match = _HOST_LINE.fullmatch(line.partition("#")[0].strip())
        if match is None or not 1 <= int(match[2]) <= MOST_SLOTS:
            raise LaunchError(
                f"{path}, line {number}: expected 'name slots=N' with N from 1 to {MOST_SLOTS}, got {line[:80]!r}"
            )
        if match[1] in hosts:
            raise LaunchError(f"{path}, line {number}: {match[1]} is listed twice")
        hosts[match[1]] = list(range(int(match[2])))
    if not hosts:
        raise LaunchError(f"{path} lists no hosts")
    return hosts


def read_variables(path: Path) -> dict[str, str]:
    """DeepSpeed hands these lines to a shell, so people quote the values. Nothing here is expanded."""
    variables = {}
    for number, line in _lines(path):
        if (match := _VARIABLE_LINE.fullmatch(line)) is None:  # The line may hold a secret, so it is not shown.
            raise LaunchError(f"{path}, line {number}: expected 'NAME=value'")
        name, value = match.groups()
        variables[name] = value[1:-1] if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" else value
    return variables


def _named(option: str, text: str, hosts: Hosts) -> Hosts:
    """The slots that `host[:slot,slot]@host...` names."""
    named: Hosts = {}
    for part in text.split("@"):
        host, colon, listed = part.strip().partition(":")
        if host not in hosts:
            raise LaunchError(f"{option} names {host!r}, which is not one of the hosts: {', '.join(hosts)}")
        known = {str(slot): slot for slot in hosts[host]}
        slots = [slot.strip() for slot in listed.split(",")] if colon else list(known)
        if unknown := [slot for slot in slots if slot not in known]:
            raise LaunchError(f"{option} names slot {unknown[0]!r} of {host}, whose slots are 0 to {len(known) - 1}")
        named[host] = list(dict.fromkeys([*named.get(host, []), *(known[slot] for slot in slots)]))
    return named


def select(hosts: Hosts, include: str, exclude: str, nodes: int, gpus: int) -> Hosts:
    """A count of -1 means all."""
    if bool(include) + bool(exclude) + (nodes != -1 or gpus != -1) > 1:
        raise LaunchError("use only one of --include, --exclude, and --num_nodes with --num_gpus")
    if include:
        named = _named("--include", include, hosts)
        return {host: named[host] for host in hosts if host in named}
    if exclude:
        named = _named("--exclude", exclude, hosts)
        left = {host: [slot for slot in slots if slot not in named.get(host, ())] for host, slots in hosts.items()}
        if not any(left.values()):
            raise LaunchError("--exclude leaves no slots")
        return {host: slots for host, slots in left.items() if slots}
    if nodes != -1 and not 1 <= nodes <= len(hosts):
        raise LaunchError(f"--num_nodes must be from 1 to the {len(hosts)} hosts, got {nodes}")
    hosts = dict(list(hosts.items())[: None if nodes == -1 else nodes])
    for host, slots in hosts.items():
        if gpus != -1 and not 1 <= gpus <= len(slots):
            raise LaunchError(f"--num_gpus must be from 1 to the {len(slots)} slots of {host}, got {gpus}")
    return {host: slots[: None if gpus == -1 else gpus] for host, slots in hosts.items()}
