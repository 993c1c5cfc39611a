"""Child processes that are always reaped."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

TIMEOUT = 600


class Child(subprocess.Popen):
    """A Python process in a group of its own, so that its children end with it."""

    def __init__(self, arguments, log, **environment):
        self.log = log
        paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment["TF_NUM_INTEROP_THREADS"] = "2"  # collectives wait on one another
        with log.open("w") as file:
            super().__init__(
                [sys.executable, *map(str, arguments)],
                cwd=log.parent,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), **environment},
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()


def require_success(*children):
    """Fails as soon as one does, since the others may be waiting for it."""
    deadline = time.monotonic() + TIMEOUT
    while (codes := {child.poll() for child in children}) != {0}:
        if codes - {None, 0} or time.monotonic() > deadline:
            raise AssertionError("\n".join(child.log.read_text()[-3000:] for child in children))
        time.sleep(0.1)


@contextlib.contextmanager
def two_workers(script, folder, *arguments):
    """Each runs in a folder of its own, as on two machines, and they meet on loopback."""
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in servers]}
    with contextlib.ExitStack() as stack:
        workers = []
        for index in range(2):
            (own := Path(folder, str(index))).mkdir(exist_ok=True)
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            child = Child([script, *arguments], own / "log", TF_CONFIG=config)
            workers.append(stack.enter_context(child))
        yield workers
