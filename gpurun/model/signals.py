"""The signals that --signal accepts."""

# Root sends them in enforced mode, so they are only those that programs use to be told something. The numbers are
# those of Linux on x86, Arm and POWER.
BY_NAME = {"HUP": 1, "INT": 2, "QUIT": 3, "USR1": 10, "USR2": 12, "ALRM": 14, "TERM": 15, "URG": 23, "XCPU": 24}
NAMES = {number: name for name, number in BY_NAME.items()}


def lead_within(time_limit: float, lead: float) -> float:
    """How long before the limit the signal comes. A limit that the policy has set may be shorter than the lead."""
    return lead if lead < time_limit else time_limit / 2
