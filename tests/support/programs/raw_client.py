"""Talks to the setuid launcher without gpurun's client. It sends its stdin to one keeper, with PID standing for
its own pid, and prints every answer, and then `hung up`."""

import os
import socket
import subprocess
import threading

ours, theirs = socket.socketpair()
subprocess.run(["/usr/local/lib/gpurun/launcher"], stdin=theirs, check=True)
theirs.close()


def forward():
    while data := os.read(0, 1 << 16):
        try:
            ours.sendall(data.replace(b"PID", b"%d" % os.getpid()))
        except OSError:
            return


threading.Thread(target=forward, daemon=True).start()
try:
    while answer := ours.recv(1 << 16):
        os.write(1, answer)
except ConnectionError:
    pass
print("hung up", flush=True)
