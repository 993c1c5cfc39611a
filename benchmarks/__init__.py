"""The code behind the figures in `docs/`, by question.

`right`, `fast` and `small` each measure one page, and `scoreboard` has the first part of "How
right". `common` holds what they share, and `headlines` copies six figures into the README.
"""
