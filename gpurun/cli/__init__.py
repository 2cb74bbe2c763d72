"""Commands and views. Nothing is decided here."""
