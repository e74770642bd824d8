"""The `tokentint` command. It parses and calls, and imports what a command needs only when that one runs."""

from tokentint.cli.app import main

__all__ = ["main"]
