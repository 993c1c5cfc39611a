"""The command's options, output and exit status. TensorFlow is imported only to do the work."""

import argparse
import contextlib
import errno
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from _tfsvi_light import __version__
from _tfsvi_light.description import as_text, read
from _tfsvi_light.options import QUANTIZER_NAMES, check

_FAILED_CHECK, _BAD_INPUT = 1, 2
_STANDARD_ERROR = 2
# As text, since TensorFlow's errors have no `errno`.
_NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        with (
            _warnings_said_afterwards(),
            _progress() as options.progress,
            _logs_kept_out(unless=options.verbose),
        ):
            report = options.run(options)
    except (ValueError, TypeError, OSError, ImportError, RuntimeError) as error:
        if causes := [cause for cause in _NO_ROOM if cause in str(error)]:
            return _fail(
                f"There is no room to write {options.output}: {causes[0]}. Free some space there "
                "and in the temporary folder, which TMPDIR sets."
            )
        return _fail(error, _FAILED_CHECK if isinstance(error, RuntimeError) else _BAD_INPUT)
    try:
        print(report, flush=True)
    except OSError as error:
        with contextlib.suppress(OSError):
            sys.stdout.close()  # or Python would try the rest again at exit
        lost = "The description was not written"
        if "output" in options:
            lost = f"{options.output} was written, but its report was not"
        remedy = "Send the standard output somewhere that can take it."
        return _fail(f"{lost}: {error.strerror}. {remedy}")
    return 0


@contextlib.contextmanager
def _warnings_said_afterwards() -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        try:
            yield
        finally:
            for each in caught:
                if issubclass(each.category, UserWarning):  # the others are for libraries' authors
                    _say("warning", each.message)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """Tells each step to a terminal, even while the logs are kept out, and to no file or pipe."""
    path_or_descriptor = os.dup(_STANDARD_ERROR) if os.isatty(_STANDARD_ERROR) else os.devnull
    with open(path_or_descriptor, "w") as screen:
        yield lambda step: print(f"{step} ...", file=screen, flush=True)


@contextlib.contextmanager
def _logs_kept_out(*, unless: bool) -> Iterator[None]:
    """Libraries print, some from C++, and the standard output is for the report alone."""
    with contextlib.ExitStack() as stack:
        if not unless:
            nowhere = stack.enter_context(open(os.devnull, "w"))
            stack.callback(os.close, terminal := os.dup(_STANDARD_ERROR))
            stack.callback(os.dup2, terminal, _STANDARD_ERROR)
            os.dup2(nowhere.fileno(), _STANDARD_ERROR)
        stack.enter_context(contextlib.redirect_stdout(sys.stderr if unless else nowhere))
        yield


def _export(options: argparse.Namespace) -> str:
    check(options)
    options.progress("Loading TensorFlow")
    from tfsvi.export._command import export_models

    report = export_models(options)
    return report.to_json() if options.json else str(report)


def _inspect(options: argparse.Namespace) -> str:
    description = read(options.file)
    return json.dumps(description, indent=2) if options.json else as_text(description)


def _c_array(options: argparse.Namespace) -> str:
    from tfsvi.export import c_array

    return str(c_array(options.model, options.output, arena_bytes=options.arena_bytes))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _say("error", f"{message}. See `{self.prog} --help`.")
        self.exit(_BAD_INPUT)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tfsvi", description="Bayesian neural networks for Keras.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    _add_export(commands)

    summary = "print what an exported file says about itself"
    command = commands.add_parser("inspect", help=summary, allow_abbrev=False)
    command.set_defaults(run=_inspect)
    command.add_argument("file", type=Path, metavar="FILE", help="or a SavedModel's folder")
    command.add_argument("--json", action="store_true", help="prints all of it, as JSON")

    summary = "write a TFLite file as a C header, for TFLite Micro"
    command = commands.add_parser("c-array", help=summary, allow_abbrev=False)
    command.set_defaults(run=_c_array)
    command.add_argument("model", type=Path, metavar="MODEL.tflite")
    command.add_argument("output", type=Path, metavar="HEADER.h")
    command.add_argument("--arena-bytes", type=_count, help="default: found by a run in Micro")

    for command in commands.choices.values():
        command.add_argument("--verbose", action="store_true", help="shows TensorFlow's logs")
    return parser


def _add_export(commands: Any) -> None:
    command = commands.add_parser(
        "export",
        help="write a saved model's predictor as a TFLite file or a SavedModel",
        description="Writes a predictor, runs what it wrote, and prints a report. Rows come from "
        "a .npy file, or a .npz file from `numpy.savez(file, INPUT_NAME=x)`.",
        epilog=f"Exit status: 0 if written, {_FAILED_CHECK} if the file failed its check, "
        f"{_BAD_INPUT} for bad input or a failed write.",
        allow_abbrev=False,
    )
    command.set_defaults(run=_export)
    add = command.add_argument
    add("models", nargs="+", type=Path, metavar="MODEL.keras", help="several give their mixture")
    add("output", metavar="OUTPUT", help="NAME.tflite, or a SavedModel's folder: NAME or NAME/")
    add("--samples", type=_count, help="posterior samples (default: 64)")
    add("--seed", type=int, help="fixes the noise (default: 0)")
    add("--method", choices=["auto", "local", "weights", "moments"], help="default: auto")
    add("--quantiles", type=_share, nargs="+", metavar="LEVEL", help="adds these to the outputs")
    add("--costs", type=Path, metavar="FILE.json", help="[actions, classes]: adds the best action")
    add("--output-draws", action="store_true", default=None, help="adds each sample's prediction")
    add("--sample-inputs", type=Path, metavar="X", help="real rows on which to check the export")
    add("--calibration-data", nargs=2, type=Path, metavar=("X", "Y"), help="held-out rows and "
        "targets, which add intervals or sets to the outputs")  # fmt: skip
    add("--level", type=_share, help="their coverage (default: 0.9)")
    add("--by", type=_column, metavar="COLUMN", help="holds it for each value of that input")
    add("--by-class", action="store_true", default=None, help="holds it for each class")
    add("--jointly", action="store_true", default=None, help="holds it for whole rows")
    add("--max-bytes", type=_count, help="TFLite only: writes the most faithful file that fits")
    add("--quantize", choices=QUANTIZER_NAMES, help="TFLite only: shrinks the stored weights, "
        "or runs the trunk in integers")  # fmt: skip
    add("--batch-size", type=_count, help="TFLite only: fixes the batch size")
    add("--warmup", action="store_true", default=None, help="SavedModel only: for TF Serving")
    add("--labels", type=Path, metavar="FILE.json", help="names of classes, targets and inputs")
    add("--import", action="append", default=[], dest="modules", metavar="MODULE",
        help="registers custom layers; may be repeated")  # fmt: skip
    add("--json", action="store_true", help="prints the report as JSON")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be an integer of at least 1. Received: {text!r}")
    return int(text)


def _column(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


def _share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"must lie between 0 and 1, such as 0.9. Received: {text!r}")


def _fail(message: Any, status: int = _BAD_INPUT) -> int:
    _say("error", message)
    return status


def _say(kind: str, message: Any) -> None:
    print(f"tfsvi: {kind}:", *str(message).split(), file=sys.stderr)
