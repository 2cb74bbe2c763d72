"""The sentences of `gpuctl why`."""

from gpurun.agent.display import safe_limit
from gpurun.model.listing import BY_OPERATOR
from gpurun.report import summaries
from gpurun.report.documents import Details, HistoryRow, JobAhead, Why, ran_to_its_end, seconds_waited, time_to_start
from gpurun.state.explain import ABOUT_TO_START
from gpurun.text import ordinal
from gpurun.units import format_duration, format_size

_MAX_JOBS_AHEAD = 5


def ended(job: HistoryRow, details: Details) -> list[str]:
    """The lines about a job that is in the history."""
    lines = [details["summary"], *summaries.next_steps(details)]
    if details["failed_lines"]:
        lines.insert(1, f"For each line's cause: gpuctl show {job['id']}")
    if job["peak_memory"] and ran_to_its_end(job):
        peak, booking = format_size(job["peak_memory"]), format_size(job["suggested_booking"] or 0)
        lines.append(f"It used at most {peak} of a GPU. To share one next time: -m {booking}")
    return lines


def live(job: Why) -> list[str]:
    """The lines about a job or a reservation that has not ended."""
    if job["state"] == "waiting":
        return _waiting(job)
    if job["state"] == "held":
        who = "An administrator can" if job["hold"] == BY_OPERATOR else "To"
        release = f"{who} let it start: gpuctl release {job['id']}"
        return [f"{_subject(job)} does not start, because {job['reason']}.", release]
    if job["state"] == "suspended":
        return [f"{_subject(job)} is suspended ({job['reason']}).", *(f"  {holder}" for holder in job["holders"])]
    where = f" on GPU {','.join(job['labels'])}" if job["labels"] else ""
    notes = f" ({job['reason']})" if job["reason"] else ""
    return [f"{_subject(job)} does not wait: it is {job['state']}{where}{notes}."]


def _subject(job: Why) -> str:
    return f"{'Sweep' if job['wants'] == 'sweep' else 'Job'} {job['id']}"


def _waiting(job: Why) -> list[str]:
    now, start = job["time"], job["estimated_start"]
    waited = format_duration(int(seconds_waited(job, now)))
    place = f" and is {ordinal(job['place'])} in line" if job["place"] else ""
    wants = "" if job["wants"] == "sweep" else f" wants {job['wants']},"
    reason = job["reason"] or ""
    lines = [
        f"{_subject(job)}{wants} has waited {waited}{place}.",
        f"It is {reason}." if reason.startswith(ABOUT_TO_START) else f"It waits because {reason}.",
    ]
    lines += [f"  {holder}" for holder in job["holders"]]
    if job["ahead"]:
        lines.append(f"Ahead of it: {_list_jobs(job['ahead'])}.")
    if start is not None:
        from gpurun.cli.views.parts import local_time  # That module imports rich, which is slow.

        within = time_to_start(job, now)
        lines.append(f"Going by the other jobs' time limits, it should start within {within}, by {local_time(start)}.")
    elif job["place"]:
        lines.append("Its start time cannot be estimated from the time limits of the other jobs.")
    if limit := safe_limit(job["fits_within"]):
        lines.append(f"With -t {limit} it would start now.")
    return lines


def _list_jobs(jobs: list[JobAhead]) -> str:
    text = ", ".join(f"{job['id']} ({job['user']})" for job in jobs[:_MAX_JOBS_AHEAD])
    if len(jobs) > _MAX_JOBS_AHEAD:
        text += f" and {len(jobs) - _MAX_JOBS_AHEAD} more"
    return text
