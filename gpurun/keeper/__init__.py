"""The keeper, which owns one ticket from the request until the job has ended."""
