"""The `prefixroute` command."""

from extproc.cli.commands import main

__all__ = ["main"]
