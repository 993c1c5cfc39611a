"""The last commit, installed in a new environment outside the checkout, runs the README's code."""

import os
import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT


def run(*command, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.mark.parametrize("versions", ["lowest", "highest"])
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readme_runs(source, versions, tmp_path):
    run(sys.executable, "-m", "venv", "environment", folder=tmp_path)
    python, place = tmp_path / "environment/bin/python", f"git+file://localhost{ROOT.as_posix()}"
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", place, folder=tmp_path)
        (place,) = (each.as_uri() for each in tmp_path.glob("*.whl"))
    pins = ["-c", ROOT / "lowest.txt"] if versions == "lowest" else []
    run(python, "-m", "pip", "install", *pins, f"tfsvi[examples] @ {place}", folder=tmp_path)

    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    printed = run(python, "-c", "\n".join([*snippets, "print(tfsvi.__file__)"]), folder=tmp_path)
    assert "[False  True]" in printed
    assert printed.splitlines()[-1].startswith(str(tmp_path))
    assert "novelty" in run(python.with_name("tfsvi"), "inspect", "model.tflite", folder=tmp_path)
