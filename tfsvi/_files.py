"""Writing a file or a folder so that a failure leaves the old one as it was."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a place to write to, and moves what was written to `path` if nothing is raised."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    # Beside the target, since a rename cannot cross file systems. The name is no number, so TF
    # Serving does not take it for a version.
    with tempfile.TemporaryDirectory(prefix=".tfsvi-", dir=target.parent) as staging:
        written = Path(staging, target.name)
        yield written
        if not (written.is_dir() and target.is_dir()):
            written.replace(target)
            return
        # A folder cannot be renamed over a full one, so the old one steps aside first.
        previous = Path(staging, target.name + ".previous")
        try:
            target.replace(previous)
            written.replace(target)
        finally:
            if previous.exists() and not target.exists():
                previous.replace(target)
