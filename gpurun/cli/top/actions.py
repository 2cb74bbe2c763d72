"""Running a gpuctl command for top. It has a process of its own, so that the screen goes on while it waits."""

import os
import subprocess

from gpurun.host import interpreter


class Action:
    """One command, such as `gpuctl cancel 41`. It goes on if top quits."""

    def __init__(self, *words: str) -> None:
        command = [*interpreter.calling("gpurun.cli.entry", "gpuctl"), *words]
        self.fd, output = os.pipe()
        try:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
        except OSError:
            os.close(self.fd)
            raise
        finally:
            os.close(output)
        self._output = b""

    def read(self) -> str | None:
        """Call this when `fd` is readable. Once the command has ended, it returns what that has said, on one line."""
        if data := os.read(self.fd, 4096):
            self._output += data
            return None
        os.close(self.fd)
        self._process.wait()
        lines = self._output.decode(errors="replace").splitlines()
        return " ".join(line.removeprefix("gpuctl: ") for line in lines)
