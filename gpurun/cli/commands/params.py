"""The arguments, options and value types that several of gpuctl's commands share."""

import time

import click

from gpurun import units
from gpurun.agent import options
from gpurun.cli.common import Parsed
from gpurun.errors import BadValue


def _parse_job_id(text: str) -> int:
    number = units.whole(text)
    if number is None:
        raise BadValue("is not a job id", "41")
    return number


JOB = Parsed("id", _parse_job_id)
COUNT = Parsed("n", options.count)
DURATION = Parsed("duration", units.parse_period)
TEXT = Parsed("text", options.label)
GPU_LIST = Parsed("list", options.gpu_list)
PAST = Parsed("when", lambda text: units.parse_when(text, time.time(), past=True))

job_id = click.argument("job_id", metavar="ID", type=JOB)
job_id_or_latest = click.argument("job_id", metavar="[ID]", type=JOB, required=False)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
as_csv = click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
since = click.option("--since", type=PAST, help="Start from this time: 7d (ago), 09:00 or 2030-01-31.")
