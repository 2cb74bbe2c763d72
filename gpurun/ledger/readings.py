"""Driver readings that keepers share, so that a burst of launches does not start NVML once each."""

from contextlib import suppress

from gpurun import codec
from gpurun.ledger.folder import Folder
from gpurun.model.gpu import Reading

VERSION = 1
_KIND = "reading"
_CANDIDATES = 4


def newest(folder: Folder, view: str, now: float) -> Reading | None:
    """The latest reading made with the same view of devices and pids. One without health will not do."""
    names = (name for name in folder.names() if name.startswith(f"{_KIND}."))
    dated = [(status.st_mtime_ns, name) for name in names if (status := folder.status(name))]
    for _, name in sorted(dated, reverse=True)[:_CANDIDATES]:
        with suppress(ValueError):
            fields = codec.parse((folder.read(name) or (b"",))[0])
            if fields.get("version") == VERSION and fields.get("view") == view and fields.get("has_health"):
                reading = codec.build(Reading, fields)
                if reading.begun <= reading.finished <= now:  # One from the future would be fresh for ever.
                    return reading
    return None


def publish(folder: Folder, reading: Reading) -> None:
    with suppress(OSError):  # Others will read the driver themselves.
        name = folder.own_name(_KIND)
        folder.remove(name)  # ext4 flushes a file that is renamed over another, and this one is not worth that.
        folder.write(name, codec.stored(reading, VERSION))
