"""`python -m tfsvi` is the `tfsvi` command."""

from _tfsvi_light.command import main

raise SystemExit(main())
