"""Pillow images that record what is done to them.

Such an image is of Pillow's own class, so no test of its type can tell. It has a program in place of its memory, and
asking for that memory is a look. After that it is an ordinary image, and recording starts again from a copy.
"""

from typing import Any

import numpy as np
from PIL import Image

from shardkit.images.codecs import Pixels
from shardkit.images.pillow_memory import CHANNELS, core_of, pixels_of
from shardkit.images.program import Program
from shardkit.images.source import Original
from shardkit.transforms.recording import Trail, active, look, trail_of, with_trail

_MEMORY = "_im"
_BLANK = {name: value for name, value in vars(Image.Image()).items() if name != _MEMORY}


class Memory:
    """On Pillow's class, this is reached only for an image that lacks its memory."""

    def __get__(self, image: Any, owner: Any = None) -> Any:
        if image is None or "_program" not in (own := vars(image)):
            raise AttributeError(f"'Image' object has no attribute {_MEMORY!r}")
        own[_MEMORY] = core = core_of(look(own["_program"]))
        if "_trail" in own:
            own["_trail"] = own["_trail"][0], contents_of(image)
        return core


def lazy_image(program: Program, like: Image.Image | None = None) -> Image.Image:
    image = object.__new__(Image.Image)
    own = image.__dict__ = _BLANK.copy()
    own["_program"], own["_size"] = program, (program.width, program.height)
    own["_mode"], own["info"] = "RGB" if program.channels == 3 else "L", like.info.copy() if like else {}
    return image


def recorded(image: Any) -> Program | None:
    """The program of an image that has no memory."""
    own = vars(image) if type(image) is Image.Image else {}
    return None if _MEMORY in own else own.get("_program")


def program_of(image: Any) -> Program | None:
    """What to record one more operation on."""
    if type(image) is not Image.Image:
        return None
    if _MEMORY in (own := image.__dict__):
        plain = image.mode in CHANNELS and all(image.size) and "transparency" not in image.info
        ours = "_program" in own or (active.run is not None and image is active.run.given)
        return Original(pixels_of(image)).program() if plain and ours else None
    if "_continued" in own and own["_program"].is_costly:  # Otherwise each view would repeat what they share.
        _pixels(image, asked=False)
    own["_continued"] = True
    program: Program = own["_program"]
    return program


def _pixels(image: Image.Image, *, asked: bool) -> Pixels:
    pixels = look(vars(image)["_program"], asked=asked)
    vars(image)["_program"] = Original(pixels).program()
    return pixels


def contents_of(image: Image.Image) -> tuple[Any, ...] | None:
    return (image.mode, image.size, image.tobytes()) if _MEMORY in vars(image) else None


@trail_of.register
def _trail_of(image: Image.Image) -> Trail | None:
    """Code that has had an image's memory may have done anything to it, unless the pixels are as they were."""
    trail, contents = vars(image).get("_trail", (None, None))
    return trail if trail is not None and contents == contents_of(image) else None


@with_trail.register
def _with_trail(image: Image.Image, trail: Trail | None) -> Image.Image:
    if trail is None:
        vars(image).pop("_trail", None)
    else:
        vars(image)["_trail"] = trail, contents_of(image)
    return image


def array_interface(real: Any) -> property:
    """NumPy only reads, so the image goes on recording."""

    def interface(image: Image.Image) -> Any:
        if recorded(image) is None:
            found = real.fget(image)
        else:
            pixels = _pixels(image, asked=True)
            shape = pixels.shape if pixels.shape[2] == 3 else pixels.shape[:2]
            found = {"version": 3, "data": pixels.tobytes(), "shape": shape, "typestr": "|u1"}
        if (run := active.run) and run.start and (trail := trail_of(image)):
            run.shown = np.frombuffer(found["data"], found["typestr"]).reshape(found["shape"]), trail
        return found

    return property(interface)
