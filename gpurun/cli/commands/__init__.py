"""The subcommands of gpuctl. `gpurun.gpuctl_commands` lists them."""
