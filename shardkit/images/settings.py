"""Carries Pillow's settings and plugins, which are globals of one process, to the processes that work for it."""

import importlib
import io
import os
import pickle
import sys
import threading
import uuid
from dataclasses import dataclass
from typing import Any

from PIL import Image

from shardkit.errors import warn_once

_TEXT_CHUNK = 1 << 20
# By module and name, with Pillow's defaults. A module that is not loaded has those.
_DEFAULTS: dict[tuple[str, str], Any] = {
    ("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"): False,
    ("PIL.PngImagePlugin", "MAX_TEXT_CHUNK"): _TEXT_CHUNK,
    ("PIL.PngImagePlugin", "MAX_TEXT_MEMORY"): 64 * _TEXT_CHUNK,
    ("PIL.TiffImagePlugin", "READ_LIBTIFF"): False,
    ("PIL.BmpImagePlugin", "USE_RAW_ALPHA"): False,
    ("PIL.GifImagePlugin", "LOADING_STRATEGY"): 0,
    ("PIL.AvifImagePlugin", "DECODE_CODEC_CHOICE"): "auto",
}
_INTERPRETER = uuid.uuid4()
lock = threading.RLock()
_waiting: dict[tuple[str, str], bytes] = {}  # the plugins that have come and are not yet loaded
if sys.platform != "win32":  # A forked worker needs it, and would never get it from a thread that is gone.
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
limit_users: list[int | None] = []  # Pillow's pixel limit, once for each thread that has lifted it


@dataclass(frozen=True)
class PillowSettings:
    """Pickling one takes this process's settings as they then are, and unpickling it applies them."""

    def __reduce__(self) -> tuple[Any, ...]:
        limit = next(iter(limit_users), Image.MAX_IMAGE_PIXELS)
        return _apply, ((_INTERPRETER, os.getpid()), _values(), limit, _plugins())


def load_plugins() -> None:
    """A plugin's module may import anything, torch too, so it waits until Pillow is needed."""
    with lock:
        for (table, name), pickled in _waiting.items():
            try:
                plugin = pickle.loads(pickled)  # code from the process that this one works for, never data
            except Exception as error:  # An import can raise anything.
                warn_once(f"Pillow's plugin for {name} cannot be loaded in a worker: {error}.")
                continue
            if table == "OPEN":
                Image.init()  # Pillow's own plugin for this format must not replace it later.
                Image.register_open(name, *plugin)
            else:
                Image.register_decoder(name, plugin)
        _waiting.clear()


def needs_settings(png: bytes, image: Image.Image) -> bool:
    """Whether a PNG may have opened only thanks to this process's settings, which its readers may lack."""
    if _values() == _DEFAULTS:
        return False
    # A lenient Pillow drops a text that is too long, so its length cannot be asked.
    texts = [value for value in image.info.values() if isinstance(value, str | bytes)]
    if any(mark in png for mark in (b"zTXt", b"iTXt", b"iCCP")) and (
        not texts or not all(texts) or sum(map(len, texts)) > _TEXT_CHUNK
    ):
        return True
    try:
        Image.open(io.BytesIO(png)).verify()
    except Exception:  # Pillow raises nearly every type.
        return True
    return False


def _values() -> dict[tuple[str, str], Any]:
    return {key: getattr(sys.modules.get(key[0]), key[1], default) for key, default in _DEFAULTS.items()}


def _plugins() -> dict[tuple[str, str], bytes]:
    import cloudpickle

    plugins = {}
    for table in ("OPEN", "DECODERS"):
        for name, plugin in list(getattr(Image, table).items()):
            maker = plugin[0] if table == "OPEN" else plugin
            if not str(getattr(maker, "__module__", "")).startswith("PIL."):
                try:
                    plugins[table, name] = cloudpickle.dumps(plugin)
                except Exception as error:  # Whatever the plugin holds may refuse in its own way.
                    warn_once(f"Pillow's plugin for {name} cannot be sent to the workers: {error}.")
    return plugins


def _apply(
    sender: tuple[uuid.UUID, int],
    values: dict[tuple[str, str], Any],
    limit: int | None,
    plugins: dict[tuple[str, str], bytes],
) -> PillowSettings:
    if sender != (_INTERPRETER, os.getpid()):
        with lock:
            for (module, name), value in _values().items():
                if values[module, name] != value:
                    setattr(importlib.import_module(module), name, values[module, name])
            if limit_users:
                limit_users[:] = [limit] * len(limit_users)
            else:
                Image.MAX_IMAGE_PIXELS = limit
            _waiting.update(plugins)
    return PillowSettings()
