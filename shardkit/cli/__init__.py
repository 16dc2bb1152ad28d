"""The `shardkit` command. Each subcommand is a module with `configure(parser)` and `run(args)`.

The modules import their work inside `run`, so that `--help` is instant.
"""

import argparse
import importlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import shardkit
from shardkit.errors import ShardkitError, printable

_COMMANDS = ("write", "stats", "info", "show", "verify", "index", "bench")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="shardkit", description="Fast image shards for PyTorch.")
    parser.add_argument("--version", action="version", version=f"shardkit {shardkit.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in _COMMANDS:
        module = importlib.import_module(f"shardkit.cli.{name}")
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.configure(command)
        command.add_argument("--json", action="store_true", help="print one JSON document")
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Python does this for stderr.
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.getLogger("PIL").setLevel(logging.CRITICAL)  # Our own error gives the cause, with the file.
    args = make_parser().parse_args(argv)
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            return int(args.run(args) or 0)
        except BrokenPipeError:  # The reader has gone, as after `| head`.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except (ShardkitError, OSError) as error:
            _complain("error", error)
            return 1
        except KeyboardInterrupt:
            _complain("error", "interrupted")
            return 130


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    _complain("warning", message)


def _complain(level: str, message: object) -> None:
    lines = "\n".join(printable(line) for line in str(message).split("\n"))
    print(f"shardkit: {level}: {lines}", file=sys.stderr)
