"""Driver readings that keepers share, so that a burst of launches does not start the driver once each."""

from gpurun import codec, log
from gpurun.ledger.folder import Folder
from gpurun.model.gpu import Reading

VERSION = 1
_KIND = "reading"
_MAX_CANDIDATES = 4


def newest(folder: Folder, view: str, now: float) -> Reading | None:
    """The latest reading that was made with the same view of devices and pids, and includes the GPUs' health."""
    names = (name for name in folder.names() if name.startswith(f"{_KIND}."))
    dated = [(status.st_mtime_ns, name) for name in names if (status := folder.status(name))]
    for _, name in sorted(dated, reverse=True)[:_MAX_CANDIDATES]:
        reading = _load(folder, name, view)
        if reading and reading.begun <= reading.finished <= now:  # One from the future would be fresh for ever.
            return reading
    return None


def _load(folder: Folder, name: str, view: str) -> Reading | None:
    """The reading in a file, or None if it is missing, invalid, or of no use to a process with this view."""
    file = folder.read(name)
    if file is None:
        return None
    data, _ = file
    try:
        fields = codec.parse(data)
        usable = fields.get("version") == VERSION and fields.get("view") == view and fields.get("has_health")
        return codec.build(Reading, fields) if usable else None
    except ValueError:
        return None


def publish(folder: Folder, reading: Reading) -> None:
    """Offer a reading to other processes. If that fails, they read the driver themselves."""
    if not folder.exists:
        return
    try:
        name = folder.own_name(_KIND)
        folder.remove(name)  # ext4 flushes a file that is renamed over another, and this one is not worth that.
        folder.write(name, codec.stored(reading, VERSION))
    except OSError as error:  # On a full disk, a warning for each reading would push real errors out of the log.
        log.debug(f"cannot share a reading of the driver in {folder.path}: {error}")
