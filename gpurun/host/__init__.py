"""Linux interfaces: processes, cgroups, users, clocks and mounts."""
