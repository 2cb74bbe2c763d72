"""How listings describe NVIDIA's GPUs."""

PROHIBITED = "is in the compute mode Prohibited"  # A value of `Gpu.fault`.
PARTITIONED_REASON = "is in MIG mode: lease its instances"  # Worded to follow "GPU 0".


def short_model(name: str) -> str:
    """A model name without its brand. For a MIG instance, only the profile, such as `MIG 1g.10gb`."""
    _, separator, profile = name.partition(" MIG ")
    if separator:
        return f"MIG {profile}"
    return name.removeprefix("NVIDIA ").removeprefix("GeForce ")
