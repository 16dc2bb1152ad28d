"""Measure what limits loading on this machine, and what would help most."""

import argparse
import contextlib
import inspect
import math
import os
import runpy
import sys
from typing import Any

from shardkit.cli import options
from shardkit.errors import OptionError, printable


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_data(parser)
    add = parser.add_argument
    add(
        "--transform",
        metavar="FILE.py:NAME",
        help="runs FILE.py and takes your transform from it: a top-level variable, or an expression such as "
        "make() (default: RandomResizedCrop(224) and a flip)",
    )
    add("--batch-size", type=options.positive, default=64, metavar="N")
    add("--workers", type=options.positive, metavar="N", help="processes that decode (default: one a core)")
    add("--device", help="where batches go (default: cuda where there is one, else cpu)")
    add("--seconds", type=_seconds, default=2.0, help="how long each measurement lasts (default: 2)")


def run(args: argparse.Namespace) -> None:
    import torch
    from torchvision.transforms import v2

    from shardkit.cli.advisor import diagnose
    from shardkit.loader.report import describe_routes

    usual = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])
    result, steps = diagnose(
        args.data,
        args.seconds,
        batch_size=args.batch_size,
        transform=_load_transform(args.transform) if args.transform else usual,
        num_workers=args.workers,
        device=args.device or ("cuda" if torch.cuda.is_available() else "cpu"),
        storage_options=options.storage_options(args),
    )
    if args.json:
        options.print_json(result)
        return
    print(f"{result['images_per_second']:,.0f} images a second with {result['workers']} worker(s).")
    print("".join(f"  {printable(line)}\n" for line in steps))
    for stage, rate in result["rates"].items():
        mark = "  <- the bottleneck" if stage == result["bottleneck"] else ""
        print(f"  {stage:<10}could sustain {rate:>11,.0f}{mark}")
    if result["slowest_step"]:
        print(f"\nThe slowest step in the workers is {printable(result['slowest_step'])}.")
    for line in describe_routes(result["on_gpu"], result["off_gpu"]):
        print(f"\n{line}")
    print(
        "\nWhat would help, measured on a sample:"
        if result["advice"]
        else "\nNo change that was tried helps."
    )
    for advice in result["advice"]:
        print(f"  {advice['gain']:4.1f}x  {printable(advice['change'])}")


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")


def _load_transform(reference: str) -> Any:
    path, _, name = reference.rpartition(":")
    if not os.path.isfile(path):
        raise OptionError(
            f"--transform {reference} names no file. Give FILE.py:NAME, such as train.py:transform."
        )
    sys.path.insert(0, os.path.dirname(os.path.abspath(path)))
    arguments, sys.argv = sys.argv, [path]
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Our own output may be a JSON document.
            names = runpy.run_path(path, run_name="shardkit_transform")
            if name.isidentifier() and name not in names:
                raise OptionError(f"{path} defines no {name} at its top level.")
            transform = eval(name, names)
    except SystemExit:
        raise OptionError(
            f'{path} exited when it was run with no arguments. Put its work under `if __name__ == "__main__":`, '
            "or put the transform in a file of its own."
        ) from None
    except OptionError:
        raise
    except Exception as error:
        raise OptionError(f"{reference} failed with {type(error).__name__}: {error}") from None
    finally:
        sys.argv = arguments
    if inspect.isfunction(transform) and not inspect.signature(transform).parameters:
        raise OptionError(f"{name} takes no image. If it makes the transform, give '{reference}()'.")
    return transform
