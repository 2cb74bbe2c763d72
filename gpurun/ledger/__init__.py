"""The folder that all users of a machine share. Everything read from it is untrusted."""
