"""Runs a part of a benchmark, measures time and memory, and prints tables."""

import argparse
import inspect
import json
import multiprocessing
import os
import re
import statistics
import time
from pathlib import Path


def run_part(description, parts):
    """Runs the function that the command line names. Its keyword arguments are the options."""
    parser = argparse.ArgumentParser(description=description)
    commands = parser.add_subparsers(required=True, metavar="PART")
    for part in parts:
        text = inspect.getdoc(part)
        command = commands.add_parser(
            part.__name__,
            help=text.splitlines()[0].replace("%", "%%"),
            description=text,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.set_defaults(part=part)
        for name, parameter in inspect.signature(part).parameters.items():
            flag = "--" + name.replace("_", "-")
            command.add_argument(flag, default=parameter.default, **_parsing(parameter.default))
    options = vars(parser.parse_args())
    options.pop("part")(**options)


def _parsing(default):
    """How to read an option: a tuple lists its choices, and `None` stands for a path."""
    if isinstance(default, bool):
        return {"action": "store_true"}
    if isinstance(default, tuple):
        return {"nargs": "+", "choices": default, "type": type(default[0])}
    if default is None:
        return {"type": Path}
    return {"type": type(default), "help": "%(default)s by default"}


def print_table(rows):
    """Prints dicts of cells as Markdown, each as it comes. The first one's keys are the columns."""
    columns = []
    for row in rows:
        if not columns:
            columns = list(row)
            print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
        print(f"| {' | '.join(str(row.get(each, '')) for each in columns)} |", flush=True)


def write_json(path, value):
    """The file appears whole or not at all, so a run can be stopped at any time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    partial.write_text(json.dumps(value))
    partial.replace(path)


def timed(function, *args, **kwargs):
    """The result and its CPU seconds, which other work on the machine changes least."""
    start = time.process_time()
    return function(*args, **kwargs), time.process_time() - start


def in_turns(measures, rounds, summary=statistics.median):
    """Summarises each measure's results by name. They take turns, so noise falls on all alike."""
    found = [{name: measure() for name, measure in measures.items()} for _ in range(rounds)]
    return {name: summary([each[name] for each in found]) for name in measures}


def in_a_new_process(function, **kwargs):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, kwds=kwargs)


def watch_memory():
    """Gives a function that tells the peak megabytes that have been added since. Linux only."""

    def megabytes(field):
        status = Path("/proc/self/status").read_text()
        return int(re.search(rf"{field}:\s*(\d+)", status)[1]) / 1000

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")
    return lambda: megabytes("VmHWM") - before
