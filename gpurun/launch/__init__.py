"""Module paths that files installed by gpurun 0.1.0 import. New code does not belong here."""
