"""Asking a keeper for a lease, and running the command. The guard and the Python API are clients too."""
