"""A job's life as a state machine. It has no I/O and no clock: `keeper.job` gives it events, and performs its actions.

An event that means nothing in the job's state is ignored, because events come from many sources and can cross.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from gpurun.keeper import events as on
from gpurun.keeper.events import Action, Event
from gpurun.model import signals
from gpurun.model import ticket as causes
from gpurun.units import format_duration

_FIRST_ANSWER = 10.0  # However short the wait's timeout, the driver gets this long to say whether a GPU is free.
WARN_BEFORE = 300.0  # A job is warned this long before it is ended. For a time limit, at most a tenth of that.
_STRAGGLERS = 1.0  # Helpers that follow the command within this time do not make the ticket lingering.
_KILL_INTERVAL = 0.5
_SUSPENDED_GRACE = 2.0  # A job that has no GPU cannot save its work.
REPORT_WITHIN = 5.0  # For a supervisor to send the exit status.
_REQUEUE_WITHIN = 30.0  # For a supervisor to queue a preempted job again.
_RECORD_INTERVAL = 2.0


class State(Enum):
    """Where a job is in its life."""

    NEW = auto()  # It has no ticket.
    WAITING = auto()
    PREPARING = auto()  # It has its GPUs, and the administrator's job_start hook runs.
    RUNNING = auto()
    SUSPENDED = auto()  # Its processes are stopped, and it waits for its GPUs. `keeper.suspender` takes it there.
    LINGERING = auto()  # The command has ended. Other processes may be left.
    ENDING = auto()  # The processes have been sent TERM, or the signal of --signal.
    ENDED = auto()  # No process is left, and the supervisor has yet to report or to ask again.
    CLEANING = auto()  # It still has its GPUs, and the administrator's job_end hook runs.
    RECORDING = auto()  # The ticket stays until the history has the job.
    DONE = auto()


# Any state can lead to DONE, because a ticket can be handed over at any time.
MOVES = {
    State.NEW: {State.WAITING, State.DONE},
    State.WAITING: {State.PREPARING, State.RUNNING, State.RECORDING, State.DONE},
    State.PREPARING: {State.RUNNING, State.CLEANING, State.DONE},
    State.RUNNING: {State.SUSPENDED, State.LINGERING, State.ENDING, State.DONE},
    State.SUSPENDED: {State.RUNNING, State.ENDING, State.DONE},
    State.LINGERING: {State.ENDING, State.ENDED, State.CLEANING, State.RECORDING, State.DONE},
    State.ENDING: {State.ENDED, State.CLEANING, State.RECORDING, State.DONE},
    State.ENDED: {State.CLEANING, State.RECORDING, State.DONE},
    State.CLEANING: {State.RECORDING, State.DONE},
    State.RECORDING: {State.WAITING, State.DONE},
    State.DONE: set(),
}
QUEUED = (State.NEW, State.WAITING)
IN_LINE = (*QUEUED, State.SUSPENDED)
UNSTARTED = (*QUEUED, State.PREPARING)
IN_HOOK = (State.PREPARING, State.CLEANING)
HOLDING = (State.RUNNING, State.SUSPENDED, State.LINGERING, State.ENDING)  # The job may have processes.


class Run(NamedTuple):
    """One run of a job, from its grant."""

    started: float  # Or last resumed.
    time_limit: float | None
    ran_before: float = 0.0
    warned: bool = False  # Of the time limit.
    signalled: bool = False  # It has had its own signal ahead of the time limit, which is now the cause if it exits.
    exited: float | None = None  # When the command ended.
    lingers: bool = False  # It has outlived its command for long enough to show that.
    kill_at: float | None = None
    status: int | None = None
    reported: bool = False  # The status is the supervisor's.
    asked_again: bool = False
    respooled: bool = False  # The supervisor has put the job back in its spool, to be run again.


class Life(NamedTuple):
    """All that decides what happens to one job next."""

    arrived: float
    grace: float  # From TERM to KILL.
    wait_timeout: float | None = None
    supervised: bool = False  # A supervisor is connected.
    kill_leftovers: bool = False
    signal: int | None = None  # These two are from --signal.
    signal_lead: float = 0.0
    eviction_grace: float = 0.0  # What it gets in place of `grace` for that lead.
    state: State = State.NEW
    run: Run | None = None
    cleans_up: bool = False  # It goes through CLEANING before it is recorded.
    cause: str | None = None  # Why gpurun ends or refuses the job.
    detail: str = ""
    due: float | None = None  # When ENDING sends the next KILL, ENDED stops waiting, or RECORDING tries again.


Step = tuple[Life, list[Action]]


def step(life: Life, event: Event, now: float) -> Step:
    """The job after `event`, and what must be done about it, in order."""
    states, handler = _HANDLERS[type(event)]
    if life.state not in states:
        return life, []
    after, actions = handler(life, event, now)
    if after.state is not life.state and after.state not in MOVES[life.state]:
        raise ValueError(f"{event} cannot move a job from {life.state.name} to {after.state.name}")
    return after, actions


def deadline(life: Life) -> float | None:
    """When the job next needs a Tick."""
    times = (life.due, _gives_up_at(life), _limit_at(life), _signal_at(life), _warning_at(life), _lingers_at(life))
    return min((time for time in times if time is not None), default=None)


def _gives_up_at(life: Life) -> float | None:
    if life.state not in QUEUED or life.wait_timeout is None:
        return None
    return life.arrived + max(life.wait_timeout, _FIRST_ANSWER if life.state is State.NEW else 0)


def _limit_at(life: Life) -> float | None:
    run = life.run
    if life.state not in HOLDING or life.state is State.SUSPENDED or life.cause or not run or run.time_limit is None:
        return None
    return run.started + run.time_limit - run.ran_before


def _signal_at(life: Life) -> float | None:
    limit, run = _limit_at(life), life.run
    if limit is None or not life.signal_lead or run is None or run.signalled or _lingers_at(life) is not None:
        return None
    return limit - signals.lead_within(run.time_limit or 0.0, life.signal_lead)


def _warning_at(life: Life) -> float | None:
    limit = _signal_at(life) or _limit_at(life)
    if limit is None or life.run is None or life.run.warned or life.run.signalled:
        return None
    return limit - min(WARN_BEFORE, (limit - life.run.started + life.run.ran_before) / 10)


def _lingers_at(life: Life) -> float | None:
    if life.state not in HOLDING or life.run is None or life.run.exited is None or life.run.lingers:
        return None
    return life.run.exited + _STRAGGLERS


def _run(life: Life) -> Run:
    assert life.run is not None, f"a job that is {life.state.name} has a run"
    return life.run


def _with_run(life: Life, **changes: Any) -> Life:
    return life._replace(run=_run(life)._replace(**changes))


# Before the grant.


def _entered(life: Life, event: on.Entered, now: float) -> Step:
    return life._replace(state=State.WAITING), []


def _preparing(life: Life, event: on.Preparing, now: float) -> Step:
    return life._replace(state=State.PREPARING, cleans_up=True), []


def _started(life: Life, event: on.Started, now: float) -> Step:
    run = Run(event.at, event.time_limit, event.ran_before, signalled=event.signalled)
    return life._replace(state=State.RUNNING, run=run, cleans_up=event.cleans_up), []


def _rejected(life: Life, event: on.Rejected, now: float) -> Step:
    return _leave_queue(life, event.cause, event.detail, [on.Refuse(event.refusal)] if event.refusal else [], now)


def _leave_queue(life: Life, cause: str, detail: str, telling: list[Action], now: float) -> Step:
    """The ticket is removed before the client is told, so that the client's next command does not see it."""
    life = life._replace(cause=cause, detail=detail)
    if life.state is State.NEW:
        return life._replace(state=State.DONE), [*telling, on.Close()]
    life, actions = _record(life, now)
    return life, actions + telling


# While the job holds its GPUs.


def _extended(life: Life, event: on.Extended, now: float) -> Step:
    return _with_run(life, time_limit=event.time_limit, warned=False), []


def _suspended(life: Life, event: on.Suspended, now: float) -> Step:
    return _with_run(life._replace(state=State.SUSPENDED), ran_before=event.ran), []


def _resumed(life: Life, event: on.Resumed, now: float) -> Step:
    return _with_run(life._replace(state=State.RUNNING), started=event.at), []


def _evicted(life: Life, event: on.Evicted, now: float) -> Step:
    if life.cause:
        return life, []
    return _end(life, event.cause, event.detail, now, event.kill_at)


def _end(life: Life, cause: str, detail: str, now: float, kill_at: float | None = None) -> Step:
    """The supervisor is told first, so that it knows the cause by the time that its child has ended."""
    life = life._replace(cause=cause, detail=detail)
    actions: list[Action] = [on.TellSupervisor(cause)] if life.supervised else []
    kill_at = now + life.grace if kill_at is None else kill_at
    if life.state is State.SUSPENDED:
        kill_at = min(kill_at, now + _SUSPENDED_GRACE)
    signal = None if cause in (causes.CANCELLED, causes.NOT_RESUMED) else life.signal
    if life.state is not State.ENDING:
        life = _ending(life, kill_at)
        actions.append(on.SayEnding(detail))
        if not (_run(life).signalled and signal == life.signal):  # A second would kill what it has started for saving.
            actions.append(on.Terminate(signal))
    elif signal != life.signal:  # It has had its own signal, and may have long to go. A cancel does not wait for that.
        life = _ending(life, min(kill_at, _run(life).kill_at or kill_at))
        actions.append(on.Terminate())
    return life, [*actions, on.Publish()]


def _ending(life: Life, kill_at: float) -> Life:
    return _with_run(life._replace(state=State.ENDING, due=kill_at), kill_at=kill_at)


def _command_ended(life: Life, event: on.CommandEnded, now: float) -> Step:
    run = _run(life)
    if run.exited is not None:
        return life, []
    life = _with_run(life, exited=now, status=run.status if run.reported else event.status)
    if run.signalled and not life.cause:
        kill_at = min((_limit_at(life) or now) + life.grace, now + life.eviction_grace)  # Others may still be saving.
        return _end(life, causes.TIME_LIMIT, _limit_detail(life), now, kill_at)
    if life.state is State.SUSPENDED:  # Somebody has killed it, and would not expect the rest to come back.
        return _ending(life, now + min(life.grace, _SUSPENDED_GRACE)), [on.Terminate(), on.Publish()]
    return life._replace(state=State.LINGERING if life.state is State.RUNNING else life.state), []


def _leftovers_seen(life: Life, event: on.LeftoversSeen, now: float) -> Step:
    if not life.kill_leftovers:
        return life, []
    return _ending(life, now + life.grace), [on.Terminate()]


def _emptied(life: Life, event: on.Emptied, now: float) -> Step:
    if _run(life).exited is None:
        return life, []
    patience = _REQUEUE_WITHIN if life.cause == causes.PREEMPTED else REPORT_WITHIN
    return _record_if_ready(
        life._replace(state=State.ENDED, detail=event.detail or life.detail, due=now + patience), now
    )


# The client, and commands.


def _connected(life: Life, event: on.Connected, now: float) -> Step:
    life = life._replace(supervised=event.supervised)
    cause = life.cause or (causes.TIME_LIMIT if life.run and life.run.signalled else None)
    return life, [on.TellSupervisor(cause)] if life.supervised and cause and life.run else []


def _disconnected(life: Life, event: on.Disconnected, now: float) -> Step:
    life = life._replace(supervised=False)
    if life.state in UNSTARTED:
        return _leave_queue(life, causes.LEFT, "", [], now)
    return _record_if_ready(life, now)


def _cancel(life: Life, event: on.Cancel, now: float) -> Step:
    detail = f"cancelled by {event.by}"
    if life.state in UNSTARTED:
        return _leave_queue(life, causes.CANCELLED, detail, [on.ReportCancel(f" was {detail}.")], now)
    if life.state in HOLDING:
        return _end(life, causes.CANCELLED, detail, now)
    if life.cause == causes.PREEMPTED:  # It has ended, but would queue again.
        return _record_if_ready(life._replace(cause=causes.CANCELLED, detail=detail), now)
    return life, []


def _reported(life: Life, event: on.Reported, now: float) -> Step:
    return _record_if_ready(_with_run(life, status=event.status, reported=True, respooled=event.again), now)


def _asked_again(life: Life, event: on.AskedAgain, now: float) -> Step:
    return _record_if_ready(_with_run(life, asked_again=True), now)


def _handed_over(life: Life, event: on.HandedOver, now: float) -> Step:
    return life._replace(state=State.DONE, due=None), [on.Close()]


# After the job has ended.


def _record_if_ready(life: Life, now: float) -> Step:
    """Record a job that has ended, unless its supervisor has more to say."""
    if life.state is not State.ENDED:
        return life, []
    run = _run(life)
    if life.supervised and not (run.asked_again if life.cause == causes.PREEMPTED else run.reported):
        return life, []
    return _record(life, now)


def _record(life: Life, now: float) -> Step:
    if life.cleans_up:
        return life._replace(state=State.CLEANING, due=None), [on.CleanUp()]
    requeue = life.cause == causes.PREEMPTED and life.supervised and _run(life).asked_again
    return life._replace(state=State.RECORDING, due=now + _RECORD_INTERVAL), [on.WriteRecord(requeue)]


def _cleaned_up(life: Life, event: on.CleanedUp, now: float) -> Step:
    """A supervisor that has asked again has put the job back in its spool, even if it has left during the hook."""
    if life.cause == causes.PREEMPTED and _run(life).asked_again and not life.supervised:
        life = _with_run(life, respooled=True)
    return _record(life._replace(cleans_up=False), now)


def _postponed(life: Life, event: on.Postponed, now: float) -> Step:
    return life._replace(due=event.until), []


def _recorded(life: Life, event: on.Recorded, now: float) -> Step:
    if event.requeued:
        return life._replace(state=State.WAITING, wait_timeout=None, run=None, cause=None, detail="", due=None), []
    actions: list[Action] = []
    if life.supervised and life.run and life.detail:  # The supervisor may have asked again for a job that is cancelled.
        actions.append(on.ReportCancel(f": {life.detail}."))
    return life._replace(state=State.DONE, due=None), [*actions, on.Close()]


def _tick(life: Life, event: on.Tick, now: float) -> Step:
    """Do one thing that is due. If more are, `deadline` has passed, and another Tick follows."""

    def is_due(time: float | None) -> bool:
        return time is not None and time <= now

    if is_due(gives_up := _gives_up_at(life)):
        return _leave_queue(life, causes.WAIT_TIMEOUT, "", [on.RefuseLate((gives_up or now) - life.arrived)], now)
    if is_due(_limit_at(life)):
        return _end(life, causes.TIME_LIMIT, _limit_detail(life), now)
    if is_due(_signal_at(life)):
        return _signal_ahead(life, now)
    if is_due(_warning_at(life)):
        return _with_run(life, warned=True), [on.WarnOfLimit((_signal_at(life) or _limit_at(life) or now) - now)]
    if is_due(_lingers_at(life)):
        return _with_run(life, lingers=True), [on.Publish()]
    if not is_due(life.due):
        return life, []
    if life.state is State.ENDING:
        return life._replace(due=now + _KILL_INTERVAL), [on.Kill()]
    return _record(life, now)


def _signal_ahead(life: Life, now: float) -> Step:
    limit = _limit_at(life) or now
    if _run(life).exited is not None:
        return _end(life, causes.TIME_LIMIT, _limit_detail(life), now, limit + life.grace)
    telling: list[Action] = [on.TellSupervisor(causes.TIME_LIMIT)] if life.supervised else []
    return _with_run(life, signalled=True), [*telling, on.SignalAhead(life.signal, limit - now), on.Publish()]


def _limit_detail(life: Life) -> str:
    return f"time limit of {format_duration((_run(life).time_limit or 0) + 1e-3)}"


_ALIVE = tuple(state for state in State if state is not State.DONE)
_AFTER_GRANT = (*HOLDING, State.ENDED)
# For each event, the states in which it counts, and what it does there.
_HANDLERS: dict[type, tuple[tuple[State, ...], Callable[[Life, Any, float], Step]]] = {
    on.Entered: ((State.NEW,), _entered),
    on.Preparing: ((State.WAITING,), _preparing),
    on.Started: ((State.WAITING, State.PREPARING), _started),
    on.Rejected: (UNSTARTED, _rejected),
    on.Connected: (_ALIVE, _connected),
    on.Disconnected: (_ALIVE, _disconnected),
    on.Cancel: ((State.WAITING, *IN_HOOK, *_AFTER_GRANT, State.RECORDING), _cancel),
    on.Extended: (HOLDING, _extended),
    on.Evicted: (HOLDING, _evicted),
    on.Suspended: ((State.RUNNING,), _suspended),
    on.Resumed: ((State.SUSPENDED,), _resumed),
    on.CommandEnded: (HOLDING, _command_ended),
    on.LeftoversSeen: ((State.LINGERING,), _leftovers_seen),
    on.Emptied: ((State.LINGERING, State.ENDING), _emptied),
    on.Reported: (_AFTER_GRANT, _reported),
    on.AskedAgain: (_AFTER_GRANT, _asked_again),
    on.CleanedUp: ((State.CLEANING,), _cleaned_up),
    on.Recorded: ((State.RECORDING,), _recorded),
    on.Postponed: ((State.RECORDING,), _postponed),
    on.HandedOver: (_ALIVE, _handed_over),
    on.Tick: (_ALIVE, _tick),
}
