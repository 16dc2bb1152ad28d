"""The C extension's functions, which _native.pyi lists.

An install with no compiler has none of them. So import this package, not its names, and test `native.BUILT`
before a call: `from shardkit import native`.
"""

from shardkit.errors import warn_once

try:
    from shardkit.native._native import *  # noqa: F403

    BUILT = True
except ImportError:
    BUILT = False


def warn_if_missing() -> None:
    if not BUILT:
        warn_once(
            "shardkit's C extension is not built, so JPEGs get no seek index and are decoded whole, at about "
            "half the speed. Install a C compiler, then install shardkit again."
        )
