"""Opening the queue. This is where a process other than a keeper chooses between cooperative and enforced mode.

Enforced mode's modules are imported only when they are needed, because they would slow gpuctl and the guard.
"""

import os

from gpurun import paths
from gpurun.config import files
from gpurun.control.local_queue import LocalQueue
from gpurun.control.queue import Queue
from gpurun.host import users
from gpurun.state.confinement import Confinement
from gpurun.state.machine import Machine
from gpurun.state.marks import MarkConfinement


def open_queue(*, lenient: bool = False, create: bool = True) -> Queue:
    """This machine's queue. With `lenient`, a broken policy file gives the default policy instead of an error.

    A command that is only about existing jobs does not `create` the ledger.
    """
    if paths.is_enforced() and os.geteuid() != 0:
        from gpurun.client.root_queue import RootQueue

        return RootQueue(lenient=lenient)
    return LocalQueue(open_ledger(files.ledger_path(), lenient=lenient, create=create))


def open_machine(*, lenient: bool = False) -> Machine:
    """The same, for a caller that only reads."""
    return open_queue(lenient=lenient, create=False).machine


def open_ledger(path: str, *, lenient: bool = False, create: bool = True) -> Machine:
    """One particular ledger, opened directly, whichever mode the machine is in."""
    confinement, other = _confinement_for(path), files.other_ledger_path(path)
    return Machine(path, users.current(), confinement, lenient=lenient, create=create, other_ledger=other)


def _confinement_for(ledger: str) -> Confinement:
    if ledger != paths.ENFORCED_LEDGER:
        return MarkConfinement()
    from gpurun.enforced.confinement import CgroupConfinement

    return CgroupConfinement()
