"""The arguments, options and value types that several of gpuctl's commands share."""

import time

import click

from gpurun import units
from gpurun.agent import options
from gpurun.cli.common import Parsed
from gpurun.errors import BadValue, UsageError
from gpurun.host import users
from gpurun.text import printable


def _parse_job_id(text: str) -> int:
    number = units.whole(text)
    if number is None:
        raise BadValue("is not a job id", "41")
    return number


def _parse_user(text: str) -> int:
    uid = users.uid_of(text)
    if uid is None:
        raise UsageError(f"there is no user {printable(text)} here. Give a user name or a numeric uid.")
    return uid


JOB = Parsed("id", _parse_job_id)
COUNT = Parsed("n", options.count)
DURATION = Parsed("duration", units.parse_period)
TEXT = Parsed("text", options.label)
GPU_LIST = Parsed("list", options.gpu_list)
USER = Parsed("user", _parse_user)
PAST = Parsed("when", lambda text: units.parse_when(text, time.time(), past=True))

job_id = click.argument("job_id", metavar="ID", type=JOB)
job_id_or_latest = click.argument("job_id", metavar="[ID]", type=JOB, required=False)
of_user = click.option("-u", "--user", "uid", type=USER, help="List only the jobs of this user name or uid.")
of_name = click.option(
    "--name", metavar="GLOB", type=TEXT, help="List only the jobs whose name, or else command, matches: 'lr-*'."
)
of_sweep = click.option("--sweep", metavar="ID", type=JOB, help="List only the lines of this sweep.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
as_csv = click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
since = click.option("--since", type=PAST, help="Start from this time: 7d (ago), 09:00 or 2030-01-31.")
reason = click.option("--reason", type=TEXT, default="", help="Why you do this, for gpuctl audit.")
