"""The machine: its driver, processes and users."""
