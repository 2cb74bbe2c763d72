"""Interpreting a command line, and preparing the job's environment. Today this runs inside the client's process."""
