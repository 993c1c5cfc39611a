"""Installs each runtime on its own under `.runtimes/`, once. Delete that folder to start again."""

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pytest

ROOT = Path(__file__).parents[2]
WEB = ROOT / "export/web"
HOME = ROOT / ".runtimes"

Command = Sequence[str | Path]

# XNNPACK picks its kernels from this file, and qemu would show it the host's.
CORTEX_A53 = """\
processor\t: {}
Features\t: fp asimd evtstrm crc32 cpuid
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd03
CPU revision\t: 4

"""


def run(command: Command, stdin: str = "") -> str:
    """Without PYTHONPATH, through which a runtime could borrow our packages."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        command, input=stdin, env=environment, capture_output=True, text=True, timeout=900
    )
    if result.returncode:
        line, output = " ".join(map(str, command)), (result.stdout + result.stderr)[-3000:]
        pytest.fail(f"`{line}` ended with {result.returncode}:\n{output}", pytrace=False)
    return result.stdout


def program(name: str, remedy: str) -> str:
    if (path := shutil.which(name)) is None:
        pytest.fail(f"`{name}` is not on the PATH. {remedy}", pytrace=False)
    return path


def installed(name: str, recipe: object, install: Callable[[Path], None]) -> Path:
    """A folder that `install` has filled. It is filled again when the recipe changes."""
    folder = HOME / name
    stamp = folder / f"installed-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}"
    if not stamp.exists():
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(folder)
        folder.mkdir(parents=True)
        install(folder)
        stamp.touch()
    return folder


def python_with(name: str, *requirements: str, python: str = sys.executable) -> Command:
    def install(folder: Path) -> None:
        run([python, "-m", "venv", folder])
        run([folder / "bin/python", "-m", "pip", "install", "--quiet", *requirements])

    return [installed(name, requirements, install) / "bin/python"]


def python_3_11() -> str:
    if sys.version_info[:2] == (3, 11):
        return sys.executable
    return program("python3.11", "tflite-runtime has no wheel for a later Python: install 3.11.")


def arm_python_with(name: str, *requirements: str) -> Command:
    """Debian's arm64 Python, unpacked into a folder and run by qemu. Needs no root."""
    qemu = program("qemu-aarch64", "Install Debian's `qemu-user`.")
    program("apt-get", "The Arm Python comes from Debian's packages: run this test on Debian.")

    def install(root: Path) -> None:
        _unpack_arm_packages(root, "python3", "libstdc++6")
        (root / "proc").mkdir(exist_ok=True)
        cores = range(os.cpu_count() or 1)
        (root / "proc/cpuinfo").write_text("".join(map(CORTEX_A53.format, cores)))
        version = (root / "usr/bin/python3").resolve().name.removeprefix("python")
        options = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 37)]
        options += [f"--python-version={version}", "--only-binary=:all:", f"--target={root}/wheels"]
        run([sys.executable, "-m", "pip", "install", "--quiet", *options, *requirements])

    root = installed(name, requirements, install)
    emulator = [qemu, "-cpu", "cortex-a53", "-L", root, "-E", f"PYTHONPATH={root}/wheels"]
    return [*emulator, root / "usr/bin/python3", "-S"]


def _unpack_arm_packages(root: Path, *packages: str) -> None:
    state = root / "apt"  # of its own, so that the system's stays as it is
    for folder in ("lists/partial", "archives/partial"):
        (state / folder).mkdir(parents=True)
    (state / "status").touch()
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
    }
    apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
    run([*apt, "update"])
    run([*apt, "install", "--download-only", "--no-install-recommends", *packages])
    for package in state.glob("archives/*.deb"):
        run(["dpkg-deb", "--extract", package, root])
    shutil.rmtree(state)
    if not (root / "lib").exists():  # newer releases keep the loader under /usr alone
        (root / "lib").symlink_to("usr/lib")


def web_modules() -> Path:
    """The `node_modules` that the page's package.json asks for."""
    npm = program("npm", "Install Node.js.")

    def install(folder: Path) -> None:
        shutil.copy(WEB / "package.json", folder)
        run([npm, "install", "--prefix", folder, "--no-audit", "--no-fund"])

    return installed("web", (WEB / "package.json").read_text(), install) / "node_modules"


def in_browser(folder: Path, *steps: list[object]) -> list[Any]:
    chromium = program("chromium", "Install Debian's `chromium`.")
    script = Path(__file__).with_name("browser.py")
    command = [*python_with("playwright", "playwright"), script, chromium, web_modules(), folder]
    return json.loads(run(command, json.dumps(steps, default=str)))
