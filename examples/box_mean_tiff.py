"""Take the local mean of every page of some TIFFs, and save it as a float32 TIFF with the same pages."""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageSequence

import shardkit as sk


def local_mean(page: Image.Image, kernel: int, device: str) -> Image.Image:
    grey = np.array(page.convert("F"))  # 16-bit and float pages keep their values.
    # Leaving the padding out of the count keeps the edges from darkening.
    means = sk.box_mean(
        torch.from_numpy(grey).to(device), kernel, padding=kernel // 2, count_include_pad=False
    )
    # An even kernel gives one row and one column more than the page has.
    return Image.fromarray(means[: page.height, : page.width].cpu().numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tiffs", type=Path, nargs="+")
    parser.add_argument("--output", type=Path, required=True, help="a folder; nothing in it is replaced")
    parser.add_argument("--kernel", type=int, default=200)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    for path in args.tiffs:
        with Image.open(path) as tiff:
            pages = [local_mean(page, args.kernel, args.device) for page in ImageSequence.Iterator(tiff)]
        target = args.output / f"{path.stem}.mean.tiff"
        with target.open("x+b") as file:
            pages[0].save(file, "TIFF", save_all=True, append_images=pages[1:])
        print(f"{target}: {len(pages)} page(s)")


if __name__ == "__main__":
    try:
        main()
    except (sk.ShardkitError, OSError) as error:
        sys.exit(f"error: {error}")
