"""The one place where tests switch the C extension off."""

from shardkit import native


def switch_off(monkeypatch):
    """Make this process act as an install with no compiler does. Worker processes keep the extension."""
    if native.BUILT:
        monkeypatch.setattr(native, "BUILT", False)
        for name in dir(native._native):
            if not name.startswith("_"):
                monkeypatch.delattr(native, name)
