"""The keeper, which owns tickets from the request until the job has ended."""
