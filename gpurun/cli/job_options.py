"""gpurun's options as click takes them, for gpurun itself and for the gpuctl commands that change a job."""

from collections.abc import Callable, Mapping
from typing import Any

import click

from gpurun.agent import options
from gpurun.host import daemon


def parameter(option: options.Option) -> click.Option:
    """Its value stays text, as it must be parsed in the same way as a variable's or a file's."""
    is_flag, multiple = None if option.metavar else True, option.name in options.REPEATABLE
    return click.Option(
        option.flags.split(), help=option.help, metavar=option.metavar, is_flag=is_flag, multiple=multiple
    )


def typed(
    context: click.Context,
    values: Mapping[str, Any],
    retype: Callable[..., str],
    renamed: Mapping[str, str] | None = None,
) -> options.Layer:
    """The settings of those options that were typed. `renamed` has the usual name of any that has another here."""
    is_typed = click.core.ParameterSource.COMMANDLINE
    given = {name: value for name, value in values.items() if context.get_parameter_source(name) is is_typed}
    for url in given.get("notify", ()):
        daemon.hide_argument(url)
    return options.from_command_line({(renamed or {}).get(name, name): text for name, text in given.items()}, retype)
