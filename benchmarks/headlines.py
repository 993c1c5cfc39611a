"""Copies six figures from the benchmark pages into the README: `python -m benchmarks.headlines`."""

import itertools
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
START, END = "<!-- headlines -->", "<!-- /headlines -->"


class Section:
    """The first table under a heading of a page in docs/. A row is known by its first cell."""

    def __init__(self, page, heading):
        anchor = re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-"))
        self._address = f"docs/{page}#{anchor}"
        _, found, rest = (ROOT / "docs" / page).read_text("utf-8").partition(f"# {heading}\n")
        if not found:
            raise KeyError(f"docs/{page} has no heading {heading!r}.")
        lines = itertools.dropwhile(lambda line: not line.startswith("|"), rest.splitlines())
        table = itertools.takewhile(lambda line: line.startswith("|"), lines)
        header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table)
        self._rows = {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}

    def link(self, text):
        return f"[{text}]({self._address})"

    def figure(self, row, column):
        return _number(self._rows[row][column])

    def row(self, row):
        return [_number(cell) for cell in self._rows[row].values()]

    def column(self, column):
        return [_number(row[column]) for row in self._rows.values() if row[column]]


def _number(cell):
    return float(cell.rstrip("x%").replace(",", ""))


def headlines():
    """Each is what was measured, as a link to its section, and the result."""
    scoreboard = Section("how-right.md", "A network with every default")
    images = Section("how-right.md", "Strange images")
    online = Section("how-right.md", "Learning from outcomes")
    prediction = Section("how-fast.md", "Prediction")
    file = Section("how-small.md", "A file with every default")
    coverage, auroc = scoreboard.column("Coverage"), images.row("`novelty`")
    return {
        scoreboard.link("Error of predicted quantiles on public tables, with no tuning"): (
            f"{scoreboard.figure('random', 'Loss over peer'):.2f}x CatBoost's"
        ),
        scoreboard.link("New targets that fall inside a 90% interval"): (
            f"{min(coverage):.0f}% to {max(coverage):.0f}%, by the kind of data"
        ),
        images.link("Telling strange images from familiar ones"): (
            f"An AUROC of {min(auroc):.2f} to {max(auroc):.2f}, by the kind of image"
        ),
        online.link("Error on later rows of a file that learns from outcomes"): (
            f"{online.figure('later rows', 'Online'):.2f}x that of the frozen model"
        ),
        prediction.link("Predicting 256 rows from 32 samples, with `refine=False`"): (
            f"{prediction.figure('`Predictor`', '256 rows, speed'):.1f}x the speed of TFP's own "
            "layers"
        ),
        file.link("The TFLite file of a network with 8 inputs and 50 hidden units"): (
            f"{file.figure('Every default', 'kB'):.0f} kB"
        ),
    }


def updated(readme):
    """The README's text, with the current figures between its two markers."""
    before, rest = readme.split(START)
    _, after = rest.split(END)
    rows = [f"| {measure} | {result} |" for measure, result in headlines().items()]
    table = "\n".join(["| Measure | Result |", "|---|---|", *rows])
    return f"{before}{START}\n\n{table}\n\n{END}{after}"


if __name__ == "__main__":
    path = ROOT / "README.md"
    path.write_text(updated(path.read_text("utf-8")), "utf-8")
