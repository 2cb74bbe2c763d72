"""No double booking, leaked lease or stuck waiter. CHAOS_LAUNCHES makes the run longer; CHAOS_SEED picks another."""

import os

import pytest
from chaos import Chaos

LAUNCHES = int(os.environ.get("CHAOS_LAUNCHES", 120))
SEED = int(os.environ.get("CHAOS_SEED", 1))
ROUNDS = max(LAUNCHES // 250, 2)

pytestmark = [pytest.mark.slow, pytest.mark.root, pytest.mark.timeout(240 + LAUNCHES)]


@pytest.mark.parametrize("enforced", [False, True], ids=["cooperative", "enforced"])
def test_the_promises_hold_under_random_faults(bare_site, enforced):
    chaos = Chaos(bare_site, enforced, SEED)
    for number in range(ROUNDS):
        chaos.round(LAUNCHES // ROUNDS, power_cut=number % 4 == 0)
        assert chaos.wrongs() == []
        print(f"round {number + 1} of {ROUNDS}: {chaos.tally['launches']} launches", flush=True)
    print(*(f"{count:7} {what}" for what, count in sorted(chaos.tally.items())), sep="\n")
    assert chaos.tally["jobs that ran"] > LAUNCHES / 10


def test_the_judge_notices_when_the_locking_is_broken(bare_site):
    chaos = Chaos(bare_site, False, SEED)
    with bare_site.path(f"{bare_site.manifest['release']}/gpurun/ledger/locks.py").open("a") as locks:
        locks.write("\nmutex = contextmanager(lambda folder: iter([None]))\n")
        # A slow ticket lock widens the race, so that a short run is sure to meet it.
        locks.write("take = lambda *given, take=take: (__import__('time').sleep(0.05), take(*given))\n")
    chaos.round(1000, power_cut=False)
    assert chaos.wrongs()[0].startswith("DOUBLE-BOOKED")
