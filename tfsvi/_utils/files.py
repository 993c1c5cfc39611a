"""Writing files so that a failure, or a kill, leaves the old ones as they were."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

_PREFIX = ".tfsvi-"  # no number, so TF Serving does not take the folder for a version


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a place to write to, and renames what was written to `path` if nothing is raised."""
    target = Path(path).resolve()
    with staging(target.parent) as folder:
        yield folder / target.name
        (folder / target.name).replace(target)


@contextlib.contextmanager
def staging(parent: Path) -> Iterator[Path]:
    """Yields an empty folder inside `parent`, and removes those that killed processes left there.

    It is beside the files' final place because a rename cannot cross file systems.
    """
    parent.mkdir(parents=True, exist_ok=True)
    for other in parent.glob(f"{_PREFIX}*/staged"):
        with contextlib.suppress(OSError), _lock(other.parent):  # its writer holds that if alive
            shutil.rmtree(other.parent)
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True) as own,
        contextlib.ExitStack() as stack,
    ):
        with contextlib.suppress(NotImplementedError):  # some file systems have no locks
            stack.enter_context(_lock(Path(own)))
        (staged := Path(own, "staged")).mkdir()
        yield staged


def _lock(folder: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(folder / "lock", blocking=False)
