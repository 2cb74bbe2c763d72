"""The agent takes a command line apart exactly as click does, or leaves it to click."""

import click
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gpurun.agent import command_line, options
from gpurun.cli import run

FLAGS = [flag for option in options.OPTIONS.values() for flag in option.spellings]
ODD = [
    "--",
    "-",
    "",
    "2",
    "python",
    "X=1",
    "--nope",
    "-z",
    "--gpu",
    "---",
    "-=",
    "--=",
    "-wg2",
    "-wq",
    "-w-",
    "-w-quiet",
]
WORDS = st.sampled_from(FLAGS + ODD) | st.builds(
    "{}{}".format, st.sampled_from(FLAGS), st.sampled_from(["=", "=2", "2", "w"])
)


def by_click(arguments):
    try:
        context = run.gpurun.make_context("gpurun", list(arguments))
    except click.UsageError:
        return None
    source = context.get_parameter_source
    typed = {name: value for name, value in context.params.items() if source(name).name == "COMMANDLINE"}
    typed.pop("words", None)
    return typed, context.params["words"]


@settings(max_examples=1500)
@given(st.lists(WORDS, max_size=5))
@example(["-wg2", "--no-wait", "-t", "-1", "--name=a=b", "--", "-x"])
def test_it_agrees_with_click(arguments):
    line = command_line.split(arguments)
    assert (line and (line.values, line.command)) == by_click(arguments)
    assert line is None or [*line.before_command, *line.command] == arguments


def test_help_and_version_are_left_to_click():
    assert [command_line.split([flag, "true"]) for flag in ("-h", "--help", "--version", "-wh")] == [None] * 4
