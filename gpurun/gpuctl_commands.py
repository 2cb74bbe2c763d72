"""The names of gpuctl's subcommands, and their modules in `gpurun.cli.commands`."""

_NAMES_BY_MODULE = {
    "status": ("status", "top", "metrics"),
    "details": ("show", "why"),
    "jobs": ("cancel", "wait", "logs", "extend", "suspend", "adopt"),
    "queue": ("hold", "release", "promote", "edit", "retry"),
    "reservations": ("reserve", "drain", "resume"),
    "history": ("history", "report"),
    "audit": ("audit",),
    "config": ("config",),
    "doctor": ("doctor",),
    "sandbox": ("sandbox",),
    "install": ("install", "uninstall", "fence"),
    "shell": ("shell-init",),
}

# Each command's module, in the order of the help. Only the module of the command that is run gets imported.
COMMANDS = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
# Commands that only the completion scripts call. No message names them.
HIDDEN_COMMANDS = {"_words": "shell"}
