"""Run a command on a free GPU."""

__version__ = "0.1.0"
