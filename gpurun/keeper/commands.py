"""Carrying out a command of gpuctl's that needs a reading of the GPUs, and the mutex."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from gpurun.errors import GpurunError
from gpurun.host import system
from gpurun.keeper.mutex import Busy
from gpurun.keeper.registration import answer
from gpurun.ledger.sockets import Call
from gpurun.model.gpu import Reading

if TYPE_CHECKING:
    from gpurun.keeper.keeper import Keeper


def with_reading(keeper: "Keeper", call: Call, act: Callable[[Reading], None], max_age: float = 0.0) -> None:
    """Call `act` with a reading, and again with another while it raises Busy. Any GpurunError is the call's answer."""

    def take_reading(reading: Reading | GpurunError) -> None:
        try:
            if isinstance(reading, GpurunError):
                raise reading
            act(reading)
        except GpurunError as error:
            answer(call, error)
        except Busy as busy:
            if busy.stuck:
                answer(call, busy.stuck)
            else:
                keeper.loop.schedule(ask, busy.retry_at)

    def ask() -> None:
        keeper.gpus.want(take_reading, system.now() - max_age)

    ask()
