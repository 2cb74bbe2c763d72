"""Putting gpurun in place for all users of a machine, with the fence and the guard, and taking it away again."""
