import io
import json
import sys

import pytest

from tests.helpers import client


@pytest.fixture
def ask(request, monkeypatch, capsys):
    """Runs a client's command, or that of the fixture with this name, and gives its output."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def ask(name, inputs, *options):
        start = request.getfixturevalue(name) if isinstance(name, str) else name
        command = [*map(str, start), *options]
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", command)
        text = inputs if isinstance(inputs, str) else json.dumps(inputs, ensure_ascii=False)
        # As in a Windows console, whose locale is not that of JSON.
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode()), "cp1252"))
        client(command[0]).main()
        return json.loads(capsys.readouterr().out)

    return ask
