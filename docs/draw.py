"""Redraws the manual's plots by running the code that they illustrate."""

import os
import re
import runpy
import shutil
from pathlib import Path

import keras
import matplotlib.pyplot as plt
import numpy as np

import tfsvi

ROOT = Path(__file__).resolve().parents[1]
PICTURES_OF_EXAMPLE = {
    "demo.py": ["penguins_check.png", "penguins_novelty.png"],
    "gap.py": ["gap.png"],
    "keep_learning.py": ["keep_learning.png"],
    "lending.py": ["lending.png"],
    "bandit.py": ["bandit.png"],
}


def draw_the_readmes_band():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    keras.utils.set_random_seed(0)
    exec(code, names := {})
    _, ax = plt.subplots(figsize=(8, 3.6), layout="constrained")
    tfsvi.plots.bands(names["model"], np.linspace(-6, 6, 300), ax=ax)
    ax.scatter(names["x"], names["y"], s=2, color="black")
    plt.savefig(ROOT / "docs/band.png", dpi=90)


if __name__ == "__main__":
    (ROOT / "output").mkdir(exist_ok=True)
    os.chdir(ROOT / "output")
    draw_the_readmes_band()
    os.chdir(ROOT)
    for example, pictures in PICTURES_OF_EXAMPLE.items():
        runpy.run_path(f"examples/{example}")
        for picture in pictures:
            shutil.copy(f"output/{picture}", "docs")
