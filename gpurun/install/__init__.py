"""Installing gpurun for all users of a machine, with the fence and the guard, and uninstalling it."""
