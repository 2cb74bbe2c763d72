"""The scheduler: pure functions, with no I/O and no clock."""
