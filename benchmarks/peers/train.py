"""Training speed beside the peers: `train.py PEERS_PYTHON`. Linux. `make benchmark-peers` runs it.

Each contender has a process, and they take turns, so a noisy minute falls on all of them.
"""

import contextlib
import statistics
import subprocess
import sys

import contenders

ROUNDS = 15


def epoch(process):
    """The seconds, and the process's peak megabytes."""
    print(file=process.stdin, flush=True)
    if not (answer := process.stdout.readline()):
        sys.exit(f"A contender failed. To see why, run: {subprocess.list2cmdline(process.args)}")
    return [float(each) for each in answer.split()]


def compare(work, pythons):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with contextlib.ExitStack() as stack:
        processes, first = {}, {}
        for name, python in pythons.items():
            command = [python, contenders.__file__, name, work]
            processes[name] = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
            first[name] = epoch(processes[name])[0]
        rounds = [{name: epoch(each) for name, each in processes.items()} for _ in range(ROUNDS)]
    widths, batch, steps = contenders.WORK[work]
    seconds = {name: statistics.median(each[name][0] for each in rounds) for name in pythons}
    print(
        f"\n| {'-'.join(map(str, widths))}, batch {batch} | µs a step | Speed | Compile, s | MB |"
    )
    print("|---|---|---|---|---|")
    for name, value in seconds.items():
        print(
            f"| {name} | {1e6 * value / steps:,.0f} | {seconds['Stock TFP Flipout'] / value:.2f}x "
            f"| {max(first[name] - value, 0):.1f} | {rounds[-1][name][1]:,.0f} |"
        )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    pythons = dict.fromkeys(contenders.HERE, sys.executable)
    for work in contenders.WORK:
        compare(work, pythons | dict.fromkeys(contenders.ELSEWHERE, sys.argv[1]))
