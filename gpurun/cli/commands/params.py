"""Options and value types that several subcommands have."""

import time

import click

from gpurun import units
from gpurun.agent import options
from gpurun.cli.common import Parsed
from gpurun.errors import BadValue


def _job_id(text: str) -> int:
    if (number := units.whole(text)) is None:
        raise BadValue("is not a job id", "41")
    return number


JOB = Parsed("id", _job_id)
COUNT = Parsed("n", options.count)
DURATION = Parsed("duration", units.parse_period)
TEXT = Parsed("text", options.label)
GPU_LIST = Parsed("list", options.gpu_list)
PAST = Parsed("when", lambda text: units.parse_when(text, time.time(), past=True))

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
as_csv = click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
since = click.option("--since", type=PAST, help="Only from then on: 7d, 09:00, 2030-01-31.")
