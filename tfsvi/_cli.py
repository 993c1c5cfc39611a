"""Where the `tfsvi` script of an earlier installation looks for the command."""

from _tfsvi_light.command import main as main
