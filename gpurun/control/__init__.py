"""Changing the queue: cancelling and extending jobs, reserving and draining GPUs."""
