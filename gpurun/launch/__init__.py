"""The client: it asks a keeper for a lease, and becomes or supervises the command."""
