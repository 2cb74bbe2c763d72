"""`gpurun.Executor`: running function calls, each in a fresh process with a lease of its own."""
