"""Compute per-channel mean and std, for Normalize."""

import argparse
import contextlib
import math
from typing import Any

from shardkit.cli import options


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_data(parser)
    add = parser.add_argument
    add("--resize", type=options.size, metavar="N|HxW", help="as after Resize (default: at stored size)")
    add("--limit", type=options.positive, metavar="N", help="read only N samples, and give standard errors")
    add(
        "--mode",
        choices=("RGB", "L", "I;16"),
        default="RGB",
        help="colour (the default), grey or 16-bit grey",
    )
    add("--draft", action="store_true", help="with --resize, decode large JPEGs at a fraction of their size")
    add("--device", help="where to sum the pixels (default: cuda where there is one, else cpu)")
    add("--workers", type=int, metavar="N", help="processes that decode (default: one a core)")
    add("--dask", metavar="ADDRESS", help="spread the work over a Dask cluster")
    add("--on-error", choices=("raise", "skip"), default="raise", help="what to do with a damaged image")


def run(args: argparse.Namespace) -> None:
    import torch
    from torchvision.transforms import v2
    from tqdm import tqdm

    from shardkit.executors import dask_client
    from shardkit.stats.fold import StatsJob

    settings = {
        "transform": v2.Resize(args.resize) if args.resize else None,
        "device": args.device or ("cuda" if not args.dask and torch.cuda.is_available() else "cpu"),
        "mode": args.mode,
        "draft": args.draft,
        "on_error": args.on_error,
    }
    job = StatsJob(args.data, args.limit, options.storage_options(args), settings)
    with (
        dask_client(args.dask) if args.dask else contextlib.nullcontext() as client,
        tqdm(total=job.samples, unit=" images", disable=None, leave=False) as bar,
    ):
        stats = job.run(executor=client, num_workers=args.workers, distributed=False, advance=bar.update)
    document: dict[str, Any] = {
        "count": stats.count,
        "pixels": stats.pixels,
        "skipped": job.samples - stats.count,
    }
    document |= {name: getattr(stats, name) for name in ("mean", "std", "min", "max", "mean_image_std")}
    if args.limit:
        # The finite population correction: the error falls to 0 as the whole dataset is read.
        unread = math.sqrt(1 - job.samples / job.catalog.samples)
        for name, errors in zip(("mean_error", "std_error"), stats._standard_errors()):
            document[name] = [None if math.isnan(error) else error * unread for error in errors]
    if args.json:
        options.print_json(document)
    else:
        print(_table(document, job.catalog.samples))


def _table(document: dict[str, Any], samples: int) -> str:
    titles = {
        "mean": "mean",
        "mean_error": "  standard error",
        "std": "std (all pixels pooled)",
        "std_error": "  standard error",
        "min": "min",
        "max": "max",
        "mean_image_std": "mean of per-image stds",
    }
    of = f" of {samples:,}" if document["count"] < samples else ""
    channels = ("red", "green", "blue") if len(document["mean"]) == 3 else ("grey",)
    lines = [f"{document['count']:,}{of} images, {document['pixels']:,} pixels, on the 0 to 1 scale", ""]
    lines.append(" " * 24 + "".join(f"{channel:>9}" for channel in channels))
    for name, title in titles.items():
        if name in document:
            lines.append(
                f"{title:<24}" + "".join(f"{'-':>9}" if x is None else f"{x:9.4f}" for x in document[name])
            )
    mean, std = (", ".join(_digits(x) for x in document[name]) for name in ("mean", "std"))
    return "\n".join([*lines, "", f"Normalize(mean=[{mean}], std=[{std}])"])


def _digits(value: float) -> str:
    """Dark 16-bit images have values that four decimals would round to nothing."""
    return f"{value:.4f}" if value >= 0.01 else f"{value:.4g}"
