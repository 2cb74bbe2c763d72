"""The manual pages, made from the click definitions."""

import inspect
from collections.abc import Iterator

import click

from gpurun import __version__
from gpurun.agent.options import SECTIONS
from gpurun.cli import completion, run


def _gpurun_page() -> str:
    examples = inspect.cleandoc(run.EXAMPLES.partition("Examples:")[2])
    body = [".SH EXAMPLES", ".nf", _escape(examples), ".fi", ".SH OPTIONS"]
    for title, section in SECTIONS.items():
        body.append(f".SS {title}")
        body += _options(run.gpurun, [option.name for option in section])
    body += _options(run.gpurun, ["version"])
    body.append(".SH ENVIRONMENT AND EXIT STATUS")
    body += _paragraphs(run.EPILOG)
    return _page("gpurun", "run a command on a free GPU", run.SYNOPSIS, body, see_also="gpuctl")


def _gpuctl_page() -> str:
    body = [".SH COMMANDS"]
    for name, command in completion.subcommands():
        arguments = " ".join(command.collect_usage_pieces(click.Context(command)))
        body.append(".SS " + _escape(f"{name} {arguments}"))
        body += _paragraphs(command.help or "")
        body += _options(command)
    return _page("gpuctl", "show and manage gpurun's jobs and GPUs", "COMMAND [ARG ...]", body, see_also="gpurun")


def _page(name: str, summary: str, synopsis: str, body: list[str], see_also: str) -> str:
    lines = [
        f'.TH {name.upper()} 1 "" "gpurun {__version__}"',
        ".SH NAME",
        f"{name} \\- {_escape(summary)}",
        ".SH SYNOPSIS",
        f".B {name}",
        _escape(synopsis),
        *body,
        ".SH SEE ALSO",
        f".BR {see_also} (1)",
    ]
    return "\n".join(lines) + "\n"


def _paragraphs(help_text: str) -> Iterator[str]:
    for paragraph in inspect.cleandoc(help_text).split("\n\n"):
        if paragraph.startswith("\b"):  # This is click's mark, on a line of its own, for text that is not rewrapped.
            yield f".PP\n.nf\n{_escape(paragraph[2:])}\n.fi"
        else:
            yield f".PP\n{_escape(paragraph)}"


def _options(command: click.Command, names: list[str] | None = None) -> Iterator[str]:
    """The entries for the command's options with these names, or for all of its options."""
    for param in command.params:
        if isinstance(param, click.Option) and (names is None or param.name in names):
            flags, help_text = param.get_help_record(click.Context(command)) or ("", "")
            yield f".TP\n.B {_escape(flags)}\n{_escape(help_text)}"


def _escape(text: str) -> str:
    """`text` with everything escaped that has a meaning in roff."""
    lines = text.replace("\\", "\\e").replace("-", "\\-").replace("'", "\\(aq").splitlines()
    return "\n".join(f"\\&{line}" if line.startswith(".") else line for line in lines)


PAGES = {"gpurun": _gpurun_page, "gpuctl": _gpuctl_page}
