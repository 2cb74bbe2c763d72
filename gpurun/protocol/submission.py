"""The message with which a client gives its dispatcher a background job or a sweep."""

from typing import NamedTuple

from gpurun.model.handling import Handling
from gpurun.model.hooks import Hooks
from gpurun.model.request import Request
from gpurun.protocol.wire import message


@message("Submission")
class Submission(NamedTuple):
    """It follows a `submit` line. The dispatcher answers as an agent answers a thin client."""

    request: Request
    handling: Handling
    words: tuple[str, ...]
    variables: tuple[str, ...]  # NAME=value.
    directory: str
    output: str | None = None
    hooks: Hooks | None = None
    hold: bool = False
    store: bool = True
    announce: bool = False  # A person is watching, and is to be told how the job stands.
    typed: tuple[str, ...] = ()  # gpurun's own options, for the advice in a refusal.
    # Descriptors come with the message, in this order, for what the dispatcher could not open by its path.
    sends_directory: bool = False
    sends_output: bool = False
    # For a sweep.
    template: str = ""
    lines: str = ""  # Compressed, in base64.
    total: int = 0
