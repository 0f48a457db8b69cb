"""The commands and their options."""

import argparse
import os
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, NoReturn

from etbackend.cli import commands
from etbackend.testing import ROUTES, SUITES

_BACKEND = "an installed backend such as `sample` or `xnnpack`, module:name or file.py:name"
_PATHS = {"path", "model", "calibration", "output", "data_path", "pte", "html", "artifacts"}
_PATHS |= {"cache", "dump_passes", "repro"}


class _Parser(argparse.ArgumentParser):
    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Also take `check`'s cases after its options, which argparse alone does not."""
        options, rest = self.parse_known_args(args, namespace)
        if rest and (not hasattr(options, "only") or any(word.startswith("-") for word in rest)):
            self.error(f"unrecognized arguments: {' '.join(rest)}")
        if rest:
            options.only = [*options.only, *rest]
        for name in _PATHS & vars(options).keys():  # A shell leaves it in `--cache=~/folder`.
            if isinstance(path := getattr(options, name), str):
                setattr(options, name, os.path.expanduser(path))
        return options

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See `{self.prog} --help`.\n")


def parser() -> argparse.ArgumentParser:
    root = _Parser(prog="etbackend", description="Write, test and debug ExecuTorch backends.")
    root.add_argument("--version", action="version", version=f"etbackend {version('etbackend')}")
    group = root.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(run: Callable[[Any], commands.Answer]) -> argparse.ArgumentParser:
        sub = group.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        sub.add_argument("--json", action="store_true", help="print JSON, and nothing else")
        sub.add_argument("--verbose", action="store_true", help="show tracebacks and all warnings")
        sub.set_defaults(run=run)
        return sub

    new = command(commands.new)
    new.add_argument("path", help="the folder to write to")
    new.add_argument("--name", help="what to call the backend (default: the folder's name)")
    new.add_argument("--native", action="store_true", help="add a C++ runtime")
    new.add_argument("--int8", action="store_true", help="for a chip that has only integers")

    check = command(commands.check)
    check.add_argument("backend", help=_BACKEND)
    check.add_argument("only", nargs="*", help="groups, cases or patterns (default: all)")
    check.add_argument("--suite", choices=SUITES, default="default", help="the set of cases")
    check.add_argument("--route", choices=ROUTES, default="lower", help="(default: lower)")
    check.add_argument("--timeout", type=float, default=120, metavar="SECONDS", help="for one case")
    check.add_argument("--list", action="store_true", help="name the cases without running them")
    check.add_argument("--no-quantize", action="store_true", help="leave the cases in float")
    _running(check)

    quantize = _quantizing(command(commands.quantize), measures=True)
    quantize.add_argument("-o", "--output", required=True, metavar="PT2", help="the file to write")
    quantize.add_argument("--html", metavar="FILE", help="also write a page with a plot")

    lower = _lowering(command(commands.lower))
    lower.add_argument("-o", "--output", required=True, metavar="PTE", help="the file to write")
    lower.add_argument("--data-path", metavar="PTD", help="write the weights to this file instead")
    lower.add_argument("--keep-zero-state", action="store_true", help="write out large zeros too")
    lower.add_argument(
        "--shared-arenas", action="store_true", help="the application's methods share their memory"
    )
    lower.add_argument("--artifacts", metavar="FOLDER", help="write the compiler's other files")

    explain = _lowering(command(commands.explain), measures=True)
    explain.add_argument("--html", metavar="FILE", help="also write a page with a picture")

    compare = _lowering(command(commands.compare))
    compare.add_argument("--calls", type=int, default=2, metavar="N", help="(default: 2)")
    compare.add_argument("--method", default="forward", help="(default: forward)")
    compare.add_argument("--repro", metavar="FOLDER", help="on a mismatch, write a small program")
    compare.add_argument("--steps", type=int, default=1, help="for integer operators (default: 1)")
    _running(compare)

    inspect = command(commands.inspect)
    inspect.add_argument("pte", help="the file to read")
    inspect.add_argument("--data-path", metavar="PTD", help="check the weights in this file too")
    return root


def _lowering(command: argparse.ArgumentParser, measures: bool = False) -> argparse.ArgumentParser:
    _quantizing(command, measures)
    command.add_argument("--quantize", action="store_true", help="for the first backend")
    rewrites = "rewrite the operators that a backend refuses into ones that it takes"
    command.add_argument("--legalize", action="store_true", default=None, help=rewrites)
    command.add_argument("--no-fold", action="store_true", help="do not fold constants")
    command.add_argument("--dump-passes", metavar="FOLDER", help="write the graph after each pass")
    command.add_argument("--cache", metavar="FOLDER", help="reuse what was compiled before")
    command.add_argument("--jobs", type=int, metavar="N", help="partitions to compile at once")
    return command


def _quantizing(command: argparse.ArgumentParser, measures: bool) -> argparse.ArgumentParser:
    """Add the model, its backends, and how to quantize it for the first."""
    command.set_defaults(measures=measures)
    command.add_argument(
        "model",
        help="a .pt2 file (loading one can run code), or module:function or file.py:function "
        "that returns (model, args)",
    )
    command.add_argument(
        "-b", "--backend", action="append", required=True, help=f"{_BACKEND}; repeat for several"
    )

    def repeated(flag: str, metavar: str, text: str, **options: Any) -> None:
        options = {"action": "append", "default": [], **options}
        command.add_argument(flag, metavar=metavar, help=f"{text}; repeat for several", **options)

    on_host = "operators to leave on the host, separated by commas"
    repeated("--exclude", "OPS", on_host, action="extend", type=_split)
    data = "quantize on these inputs: a .pt, .npy or .npz file, or a function as for the model"
    command.add_argument("--calibration", metavar="DATA", help=data)
    goal = "the decibels to reach (default: 20), or `none` to only round"
    command.add_argument("--goal", metavar="NUMBER", help=goal)
    metric = "a function of the quantized output and the float one, in whose units --goal then is"
    command.add_argument("--metric", metavar="FILE:NAME", help=metric)
    repeated("--in-float", "NAME", "a submodule, pattern, class or operator to leave unquantized")
    repeated("--prefer", "[NAME=]SCHEME", "a scheme, such as INT16, for the model or a part of it")
    clips = "minmax never clips a range (default: histogram)"
    command.add_argument("--observer", choices=("minmax", "histogram"), help=clips)
    command.add_argument("--integer-io", action="store_true", help="take and return the integers")
    return command


def _split(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _running(command: argparse.ArgumentParser) -> None:
    command.add_argument("--native", action="store_true", help="run the backend's C++ runtime")
    command.add_argument("--tolerance", type=float, help="(default: 1e-4, or 2e-2 for 16 bits)")
