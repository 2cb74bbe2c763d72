"""Finding and reading the configuration files."""
