"""The manual pages, made from the click definitions."""

import inspect
from collections.abc import Iterator

import click

from gpurun import __version__
from gpurun.agent.options import SECTIONS
from gpurun.cli import completion, run


def _roff(text: str) -> str:
    lines = text.replace("\\", "\\e").replace("-", "\\-").replace("'", "\\(aq").splitlines()
    return "\n".join(f"\\&{line}" if line.startswith(".") else line for line in lines)


def _paragraphs(text: str) -> Iterator[str]:
    for paragraph in inspect.cleandoc(text).split("\n\n"):
        yield f".PP\n.nf\n{_roff(paragraph[2:])}\n.fi" if paragraph.startswith("\b") else f".PP\n{_roff(paragraph)}"


def _options(command: click.Command, names: list[str] | None = None) -> Iterator[str]:
    for param in command.params:
        if isinstance(param, click.Option) and (names is None or param.name in names):
            flags, meaning = param.get_help_record(click.Context(command)) or ("", "")
            yield f".TP\n.B {_roff(flags)}\n{_roff(meaning)}"


def _page(name: str, summary: str, synopsis: str, body: list[str], other: str) -> str:
    head = [f'.TH {name.upper()} 1 "" "gpurun {__version__}"', ".SH NAME", f"{name} \\- {summary}"]
    return "\n".join(
        [*head, ".SH SYNOPSIS", f".B {name}", _roff(synopsis), *body, ".SH SEE ALSO", f".BR {other} (1)\n"]
    )


def _gpurun_page() -> str:
    body = [
        ".SH EXAMPLES",
        ".nf",
        _roff(inspect.cleandoc(run.EXAMPLES.partition("Examples:")[2])),
        ".fi",
        ".SH OPTIONS",
    ]
    for title, section in SECTIONS.items():
        body += [f".SS {title}", *_options(run.gpurun, [option.name for option in section])]
    body += [*_options(run.gpurun, ["version"]), ".SH ENVIRONMENT AND EXIT STATUS", *list(_paragraphs(run.EPILOG))]
    return _page("gpurun", "run a command on a free GPU", run.SYNOPSIS, body, "gpuctl")


def _gpuctl_page() -> str:
    body = [".SH COMMANDS"]
    for name, command in completion.subcommands():
        usage = " ".join(command.collect_usage_pieces(click.Context(command)))
        body += [f".SS {_roff(f'{name} {usage}')}", *_paragraphs(command.help or ""), *_options(command)]
    return _page("gpuctl", "see and manage what gpurun runs", "COMMAND [ARG ...]", body, "gpurun")


PAGES = {"gpurun": _gpurun_page, "gpuctl": _gpuctl_page}
