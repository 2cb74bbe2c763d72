"""The thin client's protocol. A message is one line: a verb, and then each word in hexadecimal, separated by spaces.

The client imports this at every launch, so it imports nothing.
"""

# The agent's first line to any client is one of these.
HELLO = b"hello"  # CONTEXT. The client checks it before it sends anything.
DECLINE = b"decline"  # The client is not of this agent's context, or the agent is full.
FAIL = b"fail"  # TEXT. The agent could not start.

# The thin client's only message. It comes with its working directory and, unless that is closed, its stderr.
LAUNCH = b"launch"  # STATE ENVIRONMENT ARGUMENT... The environment is as in /proc/self/environ.

# The agent's answers.
WRITE = b"write"  # TEXT. Write this to stderr.
STATE = b"state"  # STATE. If the agent hangs up, send this to the next one. At first the state is empty.
EXIT = b"exit"  # STATUS
INTERPRET = b"interpret"  # The client is to interpret the command line itself.
# MARK CPUS PATH CHANGES ARGUMENT... It comes with the descriptors for the job to inherit. The changes to the
# environment are separated by NUL: NAME=VALUE sets a variable, and NAME removes it.
EXEC = b"exec"
FORWARD = b"forward"  # SUBMISSION. The job is for the background. Give this to the dispatcher.

# A client says one of these to a dispatcher, which greets it as an agent does.
SUBMIT = b"submit"  # UMASK. The submission follows, as a line of JSON.
RECOVER = b"recover"  # Take over the jobs of a dispatcher that has died.
# The dispatcher answers with WRITE, EXIT and this. It says INTERPRET if root's copy is too old for it.
QUEUED = b"queued"  # ID. Print this.


def encode(verb: bytes, *words: bytes) -> bytes:
    return b" ".join([verb, *(word.hex().encode() for word in words)]) + b"\n"


def decode(line: bytes) -> tuple[bytes, list[bytes]]:
    """The verb and the words of a line that has no newline. Raises ValueError."""
    verb, *words = line.split(b" ")
    return verb, [bytes.fromhex(word.decode()) for word in words]
