"""The command line. Nothing here imports torch until a command needs it."""

from etbackend.cli.running import main

__all__ = ["main"]
