"""Show that a change to the code changed no byte of any shard, batch or statistic.

    PYTHONPATH=OLD_CHECKOUT python tools/digests record digests.json
    PYTHONPATH=NEW_CHECKOUT python tools/digests compare digests.json --only write/ stats/

The cases use the public API alone, so they run against any checkout. Each gives a digest of its values.
Its summary, warnings or error are kept as text under NAME#text, so that a difference there can be read.
Digests depend on library versions and on the CPU: record and compare in one environment.
"""

import argparse
import difflib
import hashlib
import json
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import shardkit as sk

DATA = os.environ.get("SHARDKIT_TEST_DATA") or Path(sk.__file__).parents[2] / "shared" / "data"
Case = Callable[[], tuple[Any, str]]


def chunks(value: Any) -> Iterator[bytes]:
    """All that a caller can see of a value: its type, layout, order and content."""
    yield type(value).__name__.encode()
    if hasattr(value, "stride"):
        import torch

        layout = value.stride() if value.numel() else None  # An empty tensor's strides mean nothing.
        yield repr((value.dtype, value.shape, layout, getattr(value, "canvas_size", None))).encode()
        dense = torch.empty(value.shape, dtype=value.dtype).copy_(value)
        yield dense.reshape(-1).view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray):
        yield repr((value.dtype, value.shape, value.strides)).encode() + value.tobytes()
    elif isinstance(value, Mapping | list | tuple):
        yield b"%d" % len(value)
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from chunks(item)
    else:
        yield value if isinstance(value, bytes) else repr(value).encode()


def digest(value: Any) -> str:
    total = hashlib.sha256()
    for chunk in chunks(value):
        total.update(b"%d:" % len(chunk))
        total.update(chunk)
    return total.hexdigest()[:24]


def outcome(case: Case) -> tuple[str, str]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            value, text = case()
            result = digest(value)
        except Exception as error:
            # The subclasses of ShardkitError are private, so their names may change.
            kind = sk.ShardkitError if isinstance(error, sk.ShardkitError) else type(error)
            result, text = f"raised {kind.__name__}", str(error)
    warned = {f"warning: {each.message}" for each in caught if issubclass(each.category, UserWarning)}
    return result, "\n".join([text, *sorted(warned)]).strip()


def run(data: Path, only: tuple[str, ...]) -> dict[str, str]:
    results = {}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        cases: dict[str, Case] = {}
        if any("write/".startswith(prefix[:6]) for prefix in only):
            from writes import write_cases

            cases.update(write_cases(data, scratch))
        if not all(prefix.startswith("write") for prefix in only):
            from loads import load_cases

            cases.update(load_cases(data, scratch))
        for name, case in cases.items():
            if name.startswith(only):
                results[name], text = outcome(case)
                text = text.replace(str(scratch), "TMP").replace(str(data), "DATA")
                results[f"{name}#text"] = re.sub(r" at 0x[0-9a-f]+", "", text)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], metavar="PREFIX", help="write/, load/, stats/ ...")
    parser.add_argument("--data", type=Path, default=DATA, help="the folder of real test data")
    args = parser.parse_args()
    only = tuple(args.only)
    if not args.data.is_dir():
        parser.error(f"{args.data} is not a folder. Pass the test data as --data.")
    recorded = json.loads(args.file.read_bytes()) if args.action == "compare" else {}
    found = run(args.data.resolve(), only)
    if not found:
        parser.error(f"No case starts with {' or '.join(only)}.")
    print(f"Ran {len(found) // 2} cases against {Path(sk.__file__).parent}.")
    if args.action == "record":
        args.file.write_text(json.dumps(found, indent=1) + "\n", encoding="utf-8")
        return 0
    names = dict.fromkeys([*found, *(name for name in recorded if name.startswith(only))])
    different = [name for name in names if recorded.get(name) != found.get(name)]
    for name in different:
        old, new = (side.get(name, "(no such case)").splitlines() for side in (recorded, found))
        print(name, *(line for line in difflib.ndiff(old, new) if line[0] in "+-"), sep="\n    ")
    print(f"{len(different)} differ.")
    return 1 if different else 0


if __name__ == "__main__":
    sys.exit(main())
