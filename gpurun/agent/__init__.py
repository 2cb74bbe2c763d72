"""Interpreting a command line, and preparing the job's environment. This runs inside the client's process."""
