"""No double booking, leaked lease, stuck waiter or missed time limit.

CHAOS_LAUNCHES makes the run longer; CHAOS_SEED picks another.
"""

import os

import pytest
from chaos import Chaos
from copies import FIRST_RELEASE, Copy

LAUNCHES = int(os.environ.get("CHAOS_LAUNCHES", 120))
SEED = int(os.environ.get("CHAOS_SEED", 1))
ROUNDS = max(LAUNCHES // 250, 2)

pytestmark = [pytest.mark.slow, pytest.mark.root, pytest.mark.timeout(240 + LAUNCHES)]


@pytest.mark.parametrize("enforced", [False, True], ids=["cooperative", "enforced"])
def test_the_promises_hold_under_random_faults(bare_site, enforced):
    chaos = Chaos(bare_site, enforced, SEED, Copy(bare_site.folder / "release", FIRST_RELEASE))
    for number in range(ROUNDS):
        is_last = number % 20 == 19 or number == ROUNDS - 1
        chaos.round(LAUNCHES // ROUNDS, power_cut=number % 5 == 0, mixed=number % 4 == 0, until_all_exit=is_last)
        assert chaos.wrongs() == []
        print(f"round {number + 1} of {ROUNDS}: {chaos.tally['launches']} launches", flush=True)
    print(*(f"{count:7} {what}" for what, count in sorted(chaos.tally.items())), sep="\n")
    assert chaos.tally["jobs that ran"] > LAUNCHES / 10


def test_the_judge_notices_when_the_locking_is_broken(bare_site):
    chaos = Chaos(bare_site, False, SEED)
    with bare_site.path(f"{bare_site.manifest['release']}/gpurun/ledger/locks.py").open("a") as locks:
        locks.write("\n_wait_for = lambda *_: True\n")
        # A slow ticket lock widens the race, so that a short run is sure to meet it.
        locks.write("take = lambda *given, take=take: (__import__('time').sleep(0.05), take(*given))\n")
    chaos.round(1000, power_cut=False)
    assert chaos.wrongs()[0].startswith("DOUBLE-BOOKED")
