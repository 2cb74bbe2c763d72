"""The subcommands of gpuctl."""

# By module, in the order of the help. Only the module of the command that is run is imported.
COMMANDS = {
    "watching": ("status", "top", "why", "metrics"),
    "acting": ("cancel", "wait", "logs", "extend", "adopt"),
    "holding": ("reserve", "release", "drain", "resume"),
    "past": ("history", "report"),
    "setup": ("config", "doctor", "sandbox"),
    "installing": ("install", "uninstall", "fence"),
    "shells": ("shell-init", "_words"),
}
