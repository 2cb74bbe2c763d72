"""A job's state machine, with no processes and no clock."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from gpurun.keeper import events as on
from gpurun.keeper import states
from gpurun.keeper.states import HOLDING, MOVES, QUEUED, Life, State
from gpurun.protocol.messages import Refused

REFUSAL = Refused("UsageError", "no")


class Job:
    """Gives a job events at chosen times, and the ticks that it asks for in between."""

    def __init__(self, **terms):
        self.life, self.now, self.done = Life(arrived=0, grace=30, **terms), 0, []

    def on(self, *events):
        """The actions that the events cause."""
        first = len(self.done)
        for event in events:
            self.life, actions = states.step(self.life, event, self.now)
            self.done += [(self.now, action) for action in actions]
        return [action for _, action in self.done[first:]]

    def until(self, time):
        """The actions up to this time, each with its own."""
        first = len(self.done)
        while (due := states.deadline(self.life)) is not None and due <= time:
            self.now, before = max(due, self.now), self.life
            self.on(on.Tick())
            assert self.life != before, "a tick that is due must change something, or the keeper would spin"
        self.now = time
        return self.done[first:]


def kinds(actions):
    return [type(action) for action in actions]


def running(time_limit=None, **terms):
    job = Job(**terms)
    job.on(on.Entered(), on.Started(0, time_limit))
    return job


def test_a_job_that_ends_by_itself_is_recorded_and_closed():
    job = running()
    assert job.until(1000) == []
    assert job.on(on.CommandEnded(3), on.Emptied()) == [on.WriteRecord(requeue=False)]
    assert (job.life.cause, job.life.run.status) == (None, 3)
    assert job.on(on.Recorded(False)) == [on.Close()]


def test_a_time_limit_gives_a_warning_then_term_then_kill_until_the_job_is_gone():
    job = running(1000)
    assert [(time, type(action)) for time, action in job.until(1030.6)] == [
        (900, on.WarnOfLimit),
        *((1000, kind) for kind in (on.SayEnding, on.Terminate, on.Publish)),
        (1030, on.Kill),
        (1030.5, on.Kill),
    ]
    assert job.life.cause == "time-limit"


def test_an_extension_moves_the_limit_and_the_warning():
    job = running(1000)
    job.until(950)
    job.on(on.Extended(2000))
    assert job.until(1999) == [(1800, on.WarnOfLimit(200))]


def test_the_time_limit_also_ends_leftovers():
    job = running(10)
    job.on(on.CommandEnded(0), on.LeftoversSeen())
    assert (1, on.Publish()) in job.until(9) and job.life.run.lingers
    assert (10, on.Terminate()) in job.until(10)


def test_a_jobs_own_signal_comes_ahead_of_the_limit_and_the_kill_does_not():
    job = running(1000, signal=10, signal_lead=120)
    signals = [(time, action) for time, action in job.until(1030) if isinstance(action, on.SignalAhead | on.Kill)]
    assert signals == [(880, on.SignalAhead(10, 120)), (1030, on.Kill())]
    job = running(60, signal=10, signal_lead=120)
    assert (30, on.SignalAhead(10, 30)) in job.until(30)
    job.on(on.CommandEnded(0))
    assert job.life.cause == "time-limit"


def test_leftovers_get_the_signal_as_early_as_the_command_would():
    job = running(1000, signal=10, signal_lead=120)
    job.on(on.CommandEnded(0), on.LeftoversSeen())
    signals = [(time, action) for time, action in job.until(1030) if isinstance(action, on.Terminate | on.Kill)]
    assert signals == [(880, on.Terminate(10)), (1030, on.Kill())]


def test_the_time_limit_stands_still_while_a_job_is_suspended():
    job = running(1000)
    job.until(400)
    job.on(on.Suspended(400))
    assert job.until(5000) == []
    job.on(on.Resumed(5000))
    assert (5600, on.Terminate()) in job.until(5600)


def test_killing_leftovers_is_no_failure_of_the_job():
    job = running(kill_leftovers=True)
    assert job.on(on.CommandEnded(0), on.LeftoversSeen(), on.LeftoversSeen()) == [on.Terminate()]
    assert (job.life.state, job.life.cause) == (State.ENDING, None)


def test_a_short_wait_timeout_still_lets_the_driver_answer():
    assert Job(wait_timeout=1).until(60) == [(10, on.RefuseLate(10)), (10, on.Close())]
    queued = Job(wait_timeout=1)
    queued.on(on.Entered())
    assert queued.until(1) == [(1, on.WriteRecord(False)), (1, on.RefuseLate(1))]


@pytest.mark.parametrize("report_first", [False, True])
def test_the_supervisors_exit_status_counts_in_whichever_order_it_comes(report_first):
    job = running(supervised=True)
    ended = [on.CommandEnded(None), on.Emptied()]
    actions = job.on(on.Reported(7), *ended) if report_first else job.on(*ended, on.Reported(7))
    assert (actions, job.life.run.status) == ([on.WriteRecord(False)], 7)


def test_a_supervisor_that_says_nothing_delays_the_record_only_briefly():
    job = running(supervised=True)
    assert job.on(on.CommandEnded(None), on.Emptied()) == []
    assert job.until(5) == [(5, on.WriteRecord(False))]


def preempted():
    job = running(supervised=True, wait_timeout=5)
    assert job.on(on.Evicted("preempted", "by job 2"))[0] == on.TellSupervisor("preempted")
    job.on(on.CommandEnded(-15), on.Reported(-15), on.Emptied())
    return job


def test_a_preempted_job_queues_again_with_nothing_left_of_its_run():
    job = preempted()
    assert job.on(on.AskedAgain(), on.Recorded(True)) == [on.WriteRecord(requeue=True)]
    assert job.life == Life(0, 30, supervised=True, state=State.WAITING)


def test_a_cancel_between_the_preemption_and_the_requeue_wins():
    job = preempted()
    assert job.on(on.Cancel("ann"), on.AskedAgain()) == [on.WriteRecord(requeue=False)]
    assert kinds(job.on(on.Recorded(False))) == [on.ReportCancel, on.Close]


def test_a_record_that_cannot_be_written_is_tried_again_for_as_long_as_it_takes():
    job = running()
    job.on(on.CommandEnded(0), on.Emptied(), on.Postponed(0.25))
    assert [time for time, _ in job.until(5)] == [0.25, 2.25, 4.25]
    assert job.life.state is State.RECORDING


def test_a_new_keeper_kills_when_the_last_one_would_have():
    job = running()
    job.on(on.Evicted("cancelled", "cancelled", kill_at=4))
    assert job.until(4) == [(4, on.Kill())]


def test_a_move_that_is_not_in_the_table_raises(monkeypatch):
    monkeypatch.setitem(MOVES, State.NEW, set())
    with pytest.raises(ValueError, match="from NEW to WAITING"):
        Job().on(on.Entered())


SECONDS = st.sampled_from([0.0, 0.3, 1.0, 7.0, 40.0, 500.0])
LIMITS = st.sampled_from([1.0, 20.0, 600.0])
EVENTS = st.one_of(
    st.builds(on.Connected, st.booleans()),
    st.builds(on.Extended, LIMITS),
    st.builds(on.Evicted, st.sampled_from(["preempted", "idle"]), st.just("for job 2"), st.none()),
    st.builds(on.CommandEnded, st.sampled_from([None, 0, 1])),
    st.builds(on.Reported, st.sampled_from([0, 9])),
    st.sampled_from([on.Preparing(), on.CleanedUp(), on.Suspended(0.5)]),
    st.sampled_from([on.Entered(), on.LeftoversSeen(), on.Emptied(), on.AskedAgain(), on.Tick(), on.Cancel("ann")]),
)
FINAL_EVENTS = st.sampled_from([on.Disconnected(), on.HandedOver(), on.Rejected("left", "", REFUSAL)])


class AnyOrder(RuleBasedStateMachine):
    """Events in any order, at any times. The model keeps what an observer outside the job would know."""

    @initialize(supervised=st.booleans(), kill_leftovers=st.booleans(), wait_timeout=st.none() | LIMITS)
    def begin(self, **terms):
        self.job = Job(**terms)
        self.run_from = 0  # Where the actions of the current run begin.
        self.is_cancelled = self.is_handed_over = self.has_ticket = self.is_recorded = False

    def give(self, event):
        before = self.job.life.state
        actions = self.job.on(event)
        self.has_ticket |= isinstance(event, on.Entered) and before is State.NEW
        self.is_handed_over |= isinstance(event, on.HandedOver)
        self.is_cancelled |= isinstance(event, on.Cancel) and before in (State.WAITING, State.PREPARING, *HOLDING)
        if before is State.DONE:
            assert actions == []

    @rule(event=EVENTS)
    def happen(self, event):
        self.give(event)

    @precondition(lambda self: self.job.now > 30)
    @rule(event=FINAL_EVENTS)
    def leave(self, event):
        self.give(event)

    @rule(time_limit=st.none() | LIMITS, cleans_up=st.booleans())
    def grant(self, time_limit, cleans_up):
        self.give(on.Entered())
        self.give(on.Started(self.job.now, time_limit, cleans_up))

    @rule()
    def resume(self):
        self.give(on.Resumed(self.job.now))

    @rule(seconds=SECONDS)
    def wait(self, seconds):
        self.job.until(self.job.now + seconds)
        life, now = self.job.life, self.job.now
        if life.state in set(HOLDING) - {State.SUSPENDED} and life.run.time_limit is not None and not life.cause:
            assert now < life.run.started + life.run.time_limit, "a time limit was missed"
        if life.state is State.ENDING and now >= life.run.kill_at:
            assert self.times(on.Kill) and now - self.times(on.Kill)[-1] <= 0.5
        if life.state in QUEUED and life.wait_timeout is not None:
            assert now < max(life.wait_timeout, 10)

    @precondition(lambda self: self.job.life.state is State.RECORDING)
    @rule()
    def record(self):
        write = [action for _, action in self.job.done if isinstance(action, on.WriteRecord)][-1]
        requeue = write.requeue and self.job.until(self.job.now + 2)[-1][1].requeue  # As a later try would decide.
        assert not (requeue and self.is_cancelled), "a cancelled job would run again"
        self.job.on(on.Recorded(requeue))
        self.is_recorded = not requeue
        self.run_from = len(self.job.done) if requeue else self.run_from

    def times(self, kind):
        return [time for time, action in self.job.done[self.run_from :] if isinstance(action, kind)]

    @invariant()
    def term_comes_once_and_kill_a_whole_grace_later(self):
        terms, kills = self.times(on.Terminate), self.times(on.Kill)
        assert len(terms) <= 1
        assert not kills or kills[0] >= terms[0] + (2 if self.job.life.run.ran_before else 30)

    @invariant()
    def nothing_is_recorded_or_signalled_out_of_turn(self):
        life = self.job.life
        assert len(self.times(on.CleanUp)) <= 1
        assert not (self.times(on.WriteRecord) and life.cleans_up), "the GPU would be released before its hook"
        if (self.times(on.WriteRecord) or self.times(on.CleanUp)) and life.run:
            assert life.run.exited is not None, "the GPU of a running command would be released"
        if life.run is None:
            assert not self.times(on.Terminate)
        if self.is_cancelled and life.state in HOLDING:
            assert life.state is State.ENDING

    @invariant()
    def a_job_is_closed_once_and_only_after_its_record(self):
        is_done = self.job.life.state is State.DONE
        assert len(self.times(on.Close)) == is_done
        assert not is_done or self.is_recorded or self.is_handed_over or not self.has_ticket

    @invariant()
    def only_waiting_and_running_can_last_for_ever(self):
        if self.job.life.state in (State.ENDING, State.ENDED, State.RECORDING):
            assert states.deadline(self.job.life) is not None


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(max_examples=150, stateful_step_count=40)
