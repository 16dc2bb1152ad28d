"""The functions of Pillow, torchvision and other libraries that are diverted to the recorders.

They are diverted only while a batch is being transformed, and act only in a thread that is running a transform. A
function that is missing from some version is left out, and one that a user bound earlier is not diverted. Either costs
a look, and changes no pixel.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from PIL import Image, ImageEnhance, ImageOps
from torch.utils._pytree import tree_map_only
from torchvision import transforms, tv_tensors
from torchvision.transforms import _functional_pil, functional, v2
from torchvision.transforms.v2 import functional as F

from shardkit.images.program import Op
from shardkit.transforms import albumentations, kernels, known, shortcuts
from shardkit.transforms import pillow_recorders as pillow
from shardkit.transforms.lazy_pillow import Memory, array_interface
from shardkit.transforms.lazy_tensor import LazyTensor
from shardkit.transforms.recording import Function, active, divert, still

Row = tuple[Any, Any, Callable[[Any], Any]]  # an object or a dict, a name in it, and what makes the hook

_ENHANCERS = {
    "Brightness": Op.BRIGHTNESS,
    "Contrast": Op.CONTRAST,
    "Color": Op.SATURATION,
    "Sharpness": Op.SHARPNESS,
}
_COLOURS = (
    *(f"adjust_{name}" for name in ("brightness", "contrast", "saturation", "sharpness", "hue", "gamma")),
    *("rgb_to_grayscale", "grayscale_to_rgb", "autocontrast", "equalize", "invert", "posterize", "solarize"),
    *("permute_channels", "gaussian_blur", "gaussian_noise", "jpeg", "erase"),
)
_MOVERS = (
    *("resize", "crop", "center_crop", "resized_crop", "pad", "affine", "rotate", "perspective"),
    *("hflip", "vflip", "horizontal_flip", "vertical_flip"),
)
_ON_PILLOW = {
    "adjust_hue": pillow.hue,
    "permute_channels": kernels.permute_channels,
    "gaussian_blur": kernels.gaussian_blur,
}


def _to(
    record: Function | None, moves_of: Function = still, *, colours: bool = False
) -> Callable[[Any], Any]:
    return lambda real: divert(real, record, moves_of, colours=colours)


def _on_levels(real: Function) -> Function:
    return divert(real, kernels.on_levels(real))


def _as_plain(real: Function) -> Function:
    """torchvision gives a kernel's result the type of its input, and a real tensor must not get a lazy one's."""

    def wrap(wrappee: Any, *, like: Any, **kwargs: Any) -> Any:
        if isinstance(like, LazyTensor):
            return wrappee.as_subclass(like.plain_type)
        return real(wrappee, like=like, **kwargs)

    return wrap


def _converting(real: Function) -> Function:
    """`Normalize`, and a `ToDtype` to floats that no later step would convert, make a Pillow image its tensor."""

    def call(step: Any, *inputs: Any, **options: Any) -> Any:
        if (run := active.run) is None or options:
            return real(step, *inputs, **options)
        if (
            len(inputs) == 1
            and not run.start
            and (result := shortcuts.converted(step, inputs[0])) is not None
        ):
            return result
        dtype = known.for_type(getattr(step, "dtype", torch.float32), tv_tensors.Image)
        if dtype is not None and dtype.is_floating_point and id(step) not in run.idle_steps:
            to_tensor = F.to_image if isinstance(step, v2.Transform) else functional.pil_to_tensor
            inputs = tree_map_only(Image.Image, to_tensor, inputs)
        return real(step, *inputs)

    return call


def _unbatched(real: Function) -> Function:
    """`AugMix` makes its image a batch of one, which no recorder takes."""

    def apply(step: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if (run := active.run) is None or batch.ndim != 4 or len(batch) != 1:
            return real(step, batch, *args, **kwargs)
        given, run.given = run.given, batch[0]
        try:
            return real(step, run.given, *args, **kwargs)[None]
        finally:
            run.given = given

    return apply


def _pillow_rows() -> Iterator[Row]:
    image = Image.Image
    yield image, "__array_interface__", array_interface
    yield image, "copy", _to(pillow.copy)
    yield image, "convert", _to(pillow.convert, colours=True)
    yield image, "crop", _to(pillow.crop, pillow.crop_moves)
    yield image, "resize", _to(pillow.resize, pillow.resize_moves)
    yield image, "transpose", _to(pillow.transpose, pillow.transpose_moves)
    yield image, "transform", _to(pillow.transform, pillow.transform_moves)
    yield image, "point", _to(pillow.point, colours=True)
    yield image, "filter", _to(pillow.blur, pillow.filter_moves, colours=True)
    yield ImageOps, "autocontrast", _to(pillow.autocontrast, colours=True)
    yield ImageOps, "equalize", _to(pillow.equalize, colours=True)
    yield ImageOps, "expand", _to(pillow.expand, pillow.expand_moves)
    yield ImageOps, "exif_transpose", _to(pillow.exif_transpose, lambda *args, **kwargs: None)
    yield ImageEnhance._Enhance, "enhance", pillow.enhance
    for name, code in _ENHANCERS.items():
        yield (kind := getattr(ImageEnhance, name)), "__init__", pillow.enhancer_init(kind, code)
    yield _functional_pil, "adjust_hue", _to(pillow.hue, colours=True)
    yield _functional_pil, "to_grayscale", _to(pillow.grey, colours=True)
    yield _functional_pil, "pad", _to(pillow.pad, pillow.pad_moves)


def _torchvision_rows() -> Iterator[Row]:
    yield functional, "to_tensor", _to(kernels.to_tensor)
    yield functional, "normalize", _on_levels
    yield functional, "convert_image_dtype", _on_levels
    yield functional, "gaussian_blur", _to(kernels.gaussian_blur, colours=True)
    for module in functional, F:
        yield module, "pil_to_tensor", _to(kernels.pil_to_tensor)
        yield module, "to_pil_image", _to(kernels.to_pil_image)
    yield F, "to_image", _to(kernels.to_image)
    yield v2.AugMix, "_apply_image_or_video_transform", _unbatched
    yield tv_tensors, "wrap", _as_plain
    for step in v2.ToDtype, v2.Normalize, transforms.Normalize:
        yield step, "__call__", _converting
    yield _kernels_of("pad"), Image.Image, _to(pillow.pad, pillow.pad_moves)
    for name, record in _ON_PILLOW.items():
        yield _kernels_of(name), Image.Image, _to(record, colours=True)
    for kind in torch.Tensor, tv_tensors.Image:
        for name in "normalize", "to_dtype":
            yield _kernels_of(name), kind, _on_levels
        for name in _COLOURS:
            yield _kernels_of(name), kind, _to(getattr(kernels, name, None), colours=True)
        for name in _MOVERS:
            moves_of = kernels.moves_by_pillow(getattr(F, name))
            yield _kernels_of(name), kind, _to(getattr(kernels, name, None), moves_of)


def _trail_rows() -> Iterator[Row]:
    """These record nothing, and tell annotations what they did."""
    yield Image, "fromarray", _to(None)
    yield Image.Image, "thumbnail", pillow.thumbnail
    yield Image.Image, "paste", pillow.paste
    for name in "erase", "jpeg", "gaussian_noise":
        yield _kernels_of(name), Image.Image, _to(None, colours=True)
    for name in {*_COLOURS} - {"gaussian_blur"}:
        yield functional, name, _to(None, colours=True)
    for name in filter(functools.partial(hasattr, functional), _MOVERS):
        on_pillow = kernels.moves_by_pillow(getattr(functional, name))
        yield functional, name, _to(None, functools.partial(_unless_pillow, on_pillow))


def _unless_pillow(moves_of: Function, image: Any, *args: Any, **kwargs: Any) -> Any:
    """Pillow's own methods leave a trail."""
    return None if isinstance(image, Image.Image) else moves_of(image, *args, **kwargs)


def _optional_rows() -> Iterator[Row]:
    if timm := sys.modules.get("timm.data.transforms"):
        # It takes any tensor for converted, and would leave a 16-bit one unscaled.
        yield getattr(timm, "MaybeToTensor", None), "__call__", _scaling_uint16
    if "albumentations" in sys.modules:
        yield from albumentations.rows()


def _scaling_uint16(real: Function) -> Function:
    return lambda step, pic: (
        functional.to_tensor(pic)
        if active.run and getattr(pic, "dtype", None) is torch.uint16
        else real(step, pic)
    )


def _kernels_of(name: str) -> dict[Any, Any]:
    found: dict[Any, Any] = getattr(F._utils, "_KERNEL_REGISTRY", {}).get(getattr(F, name, None), {})
    return found


_ABSENT = object()
_made = functools.lru_cache(maxsize=1024)(lambda make, real: make(real))


class _Table:
    """Hooks that are in place while any thread needs them."""

    def __init__(self, rows: Callable[[], Any]) -> None:
        self._rows, self._users = rows, 0
        self._undo: list[tuple[Any, Any, Any, Any]] = []

    def enter(self) -> None:
        self._users += 1
        for owner, name, make in self._rows() if self._users == 1 else ():
            real = owner.get(name) if type(owner) is dict else getattr(owner, name, None)
            if real is not None:
                own = real if type(owner) is dict else vars(owner).get(name, _ABSENT)
                self._undo.append((owner, name, own, hook := _made(make, real)))
                _put(owner, name, hook)

    def leave(self) -> None:
        self._users -= 1
        while self._undo and not self._users:
            owner, name, own, hook = self._undo.pop()
            names = owner if type(owner) is dict else vars(owner)
            if names.get(name) is hook:  # Others may patch them too.
                _put(owner, name, own)


def _put(owner: Any, name: Any, value: Any) -> None:
    if type(owner) is dict:
        owner[name] = value
    elif value is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


_lock = threading.RLock()
if sys.platform != "win32":  # A forked worker needs it, and needs no table to be half in place.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
_RECORDING = _Table(functools.cache(lambda: [*_pillow_rows(), *_torchvision_rows(), *shortcuts.rows()]))
_TRAILS = _Table(functools.cache(lambda: [*_trail_rows()]))
_OPTIONAL = _Table(_optional_rows)


@contextlib.contextmanager
def diverted(*, trails: bool) -> Iterator[None]:
    """`trails` says that annotations will follow a step."""
    with contextlib.ExitStack() as stack:
        with _lock:
            if "_im" not in vars(Image.Image):  # This stays, for the images that a step keeps.
                Image.Image._im = Memory()  # type: ignore[assignment]
            for table in _RECORDING, _OPTIONAL, *[_TRAILS] * trails:
                stack.callback(_leave, table)
                table.enter()
        yield


def _leave(table: _Table) -> None:
    with _lock:
        table.leave()
