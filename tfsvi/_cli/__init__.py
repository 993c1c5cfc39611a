"""The `tfsvi` command, for build pipelines."""

from tfsvi._cli.command import main

__all__ = ["main"]
