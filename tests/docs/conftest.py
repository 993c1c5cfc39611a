import matplotlib.pyplot as plt
import pytest


@pytest.fixture(autouse=True)
def _in_an_empty_folder_without_a_screen(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    yield
    plt.close("all")
