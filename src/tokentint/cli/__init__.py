"""The `tokentint` command. It parses and calls, and imports what a command needs only when that one runs.

app         gathers the commands, and turns an error into a message and an exit status
*_command   one command each
flags       makes flags from the declared settings
notices     what goes to standard error
"""

from tokentint.cli.app import main

__all__ = ["main"]
