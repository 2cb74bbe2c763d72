"""The C sources, and the code that compiles them on demand."""
