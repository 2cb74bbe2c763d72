"""Enforced mode: root's entry point, its validation of requests, job cgroups and the fence."""
