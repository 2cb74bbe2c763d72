"""The subcommands of gpuctl."""

# By module, in the order of the help. Only the module of the command that is run is imported.
COMMANDS = {
    "status": ("status", "top", "why", "metrics"),
    "jobs": ("cancel", "wait", "logs", "extend", "adopt"),
    "reservations": ("reserve", "release", "drain", "resume"),
    "history": ("history", "report"),
    "config": ("config",),
    "doctor": ("doctor",),
    "sandbox": ("sandbox",),
    "install": ("install", "uninstall", "fence"),
    "shell": ("shell-init", "_words"),
}
