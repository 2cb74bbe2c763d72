"""The table of `gpuctl status --hosts`."""

from collections.abc import Sequence

from rich.text import Text

from gpurun.cli.views import parts
from gpurun.cli.views.parts import cell, column, wrapping_column
from gpurun.driver import wording
from gpurun.report.documents import HostGpu, HostStatus
from gpurun.report.hosts import UP
from gpurun.text import gpu_range, shorten

_MAX_CELL = 300


def show(hosts: Sequence[HostStatus]) -> None:
    columns = column("Host", max_width=24), column("Free", "right"), column("Waiting", "right")
    rows = parts.table(*columns, wrapping_column("GPUs"))
    for host in hosts:
        if host["state"] == UP:
            free = cell(f"{host['free']} of {len(host['gpus'])}", "green" if host["free"] else "")
            rows.add_row(cell(host["host"]), free, cell(host["waiting"]), Text("\n").join(_lines(host)))
        else:
            rows.add_row(cell(host["host"]), "-", "-", cell(f"{host['state']}: {host['error']}", "red"))
    parts.console().print(rows)


def _lines(host: HostStatus) -> list[Text]:
    """A line for each set of GPUs that are alike, with the free ones first."""
    labels_by_text: dict[tuple[bool, str], list[str]] = {}
    for gpu in host["gpus"]:
        labels_by_text.setdefault((gpu["free"], _describe(gpu)), []).append(gpu["label"])
    lines = [
        cell(shorten(f"{gpu_range(labels)}: {text}", _MAX_CELL), "green" if is_free else "")
        for (is_free, text), labels in sorted(labels_by_text.items(), key=lambda item: not item[0][0])
    ]
    if host["older"]:
        lines.append(cell(f"It has an older gpurun, {host['gpurun']}.", "yellow"))
    return lines


def _describe(gpu: HostGpu) -> str:
    model = f"{wording.short_model(gpu['name'] or '-')}, {parts.size(gpu['memory_total'])}"
    if gpu["free"] and gpu["reserved_in"] is not None:
        return f"free, but reserved in {parts.duration(gpu['reserved_in'])} ({model})"
    if gpu["state"] == "idle":
        return f"{'free' if gpu['free'] else 'kept for a waiting job'} ({model})"
    users = f" by {', '.join(gpu['users'])}" if gpu["users"] else ""
    return f"{'held' if gpu['state'] == 'exclusive' else gpu['state']}{users} ({model})"
