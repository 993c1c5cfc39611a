"""`python -m tfsvi` is the `tfsvi` command."""

from tfsvi._cli import main

raise SystemExit(main())
