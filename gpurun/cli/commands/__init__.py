"""The subcommands of gpuctl."""
