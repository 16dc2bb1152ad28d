"""Runs an operation in Pillow or torch. This defines its bytes, and serves wherever the C does not."""

from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from shardkit.images.codecs import Pixels
from shardkit.images.program import Op, Operation
from shardkit.images.view import View


def apply(pixels: Pixels, op: Operation) -> Pixels:
    if isinstance(op, View):
        return _viewed(pixels, op)
    if type(op) is not tuple:
        return op.of_pixels(pixels)  # type: ignore[attr-defined]
    if op[0] >= Op.TORCH_BRIGHTNESS:
        return _in_torch(pixels, *op)
    return np.atleast_3d(np.asarray(_in_pillow(_image(pixels), *op)))


def _image(pixels: Pixels) -> Image.Image:
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def _viewed(pixels: Pixels, view: View) -> Pixels:
    """The rectangle may reach past `pixels` where the wanted part of the result does not read it."""
    rows, columns = (
        np.arange(first, first + count).clip(0, side - 1)
        for first, count, side in zip(view[:2], view[2:4], pixels.shape)
    )
    pixels = pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    if pixels.shape[:2] != view[2:4]:
        pixels = pixels[rows - rows[0]][:, columns - columns[0]]
    pixels = pixels[:, ::-1] if view.mirror_before else pixels
    if view.resizes and (view.as_torch or pixels.itemsize > 1):
        pixels = _resized_by_torch(pixels, view)
    elif view.resizes:
        how = Image.Resampling.BICUBIC if view.bicubic else Image.Resampling.BILINEAR
        pixels = np.atleast_3d(
            np.asarray(_image(pixels).resize((view.resized_width, view.resized_height), how))
        )
    window = pixels[view.out_top :, view.out_left :][: view.out_height, : view.out_width]
    return window[:, ::-1] if view.mirror_after else window


def _resized_by_torch(pixels: Pixels, view: View) -> Pixels:
    import torch
    from torchvision.transforms.v2 import InterpolationMode, functional

    wide = pixels.dtype == np.uint16  # torchvision would truncate these, and wrap an overshoot.
    image = torch.from_numpy(np.array(pixels, np.float32 if wide else np.uint8, order="C"))
    how = InterpolationMode.BICUBIC if view.bicubic else InterpolationMode.BILINEAR
    image = functional.resize(image.permute(2, 0, 1), [view.resized_height, view.resized_width], how)
    resized: Pixels = (image.round_().clamp_(0, 65535) if wide else image).permute(1, 2, 0).numpy()
    return resized.astype(pixels.dtype, copy=False)


def _in_pillow(image: Image.Image, code: Op, *values: Any) -> Image.Image:
    match code:
        case Op.TRANSPOSE:
            return image.transpose(*values)
        case Op.WARP:
            height, width, matrix, resample, fill = values
            colour = fill if image.mode == "RGB" else fill[0]
            return image.transform(
                (width, height), Image.Transform.AFFINE, matrix, resample, fillcolor=colour
            )
        case Op.TABLE:
            return image.point(list(values[0]))
        case Op.BRIGHTNESS:
            return ImageEnhance.Brightness(image).enhance(*values)
        case Op.CONTRAST:
            return ImageEnhance.Contrast(image).enhance(*values)
        case Op.SATURATION:
            return ImageEnhance.Color(image).enhance(*values)
        case Op.SHARPNESS:
            return ImageEnhance.Sharpness(image).enhance(*values)
        case Op.HUE:
            hue, *others = image.convert("HSV").split()
            turned = hue.point([(level + values[0]) % 256 for level in range(256)])
            return Image.merge("HSV", [turned, *others]).convert("RGB")
        case Op.GREY:
            return image.convert("L").convert("L" if values[0] == 1 else "RGB")
        case Op.AUTOCONTRAST:
            return ImageOps.autocontrast(image)
        case Op.EQUALIZE:
            return ImageOps.equalize(image)
        case Op.PERMUTE:
            return Image.merge("RGB", [image.getchannel(channel) for channel in values[0]])
        case _:
            return image.filter(ImageFilter.GaussianBlur(values))


def _in_torch(pixels: Pixels, code: Op, *values: Any) -> Pixels:
    import torch
    from torchvision.transforms.v2 import functional as F

    image = torch.from_numpy(np.array(pixels, order="C")).permute(2, 0, 1)
    if code == Op.TORCH_WARP:  # The public functions take angles, and not the matrix that those come to.
        height, width, matrix, bilinear, fill, has_fill = values
        theta = torch.tensor(matrix, dtype=torch.float32).reshape(1, 2, 3)
        grid = F._geometry._affine_grid(theta, w=pixels.shape[1], h=pixels.shape[0], ow=width, oh=height)
        how, levels = "bilinear" if bilinear else "nearest", list(fill[: len(image)])
        image = F._geometry._apply_grid_transform(image, grid, how, fill=levels if has_fill else None)
    else:
        functions = {
            Op.TORCH_BRIGHTNESS: F.adjust_brightness,
            Op.TORCH_CONTRAST: F.adjust_contrast,
            Op.TORCH_SATURATION: F.adjust_saturation,
            Op.TORCH_SHARPNESS: F.adjust_sharpness,
            Op.TORCH_HUE: F.adjust_hue,
            Op.TORCH_GREY: F.rgb_to_grayscale,
            Op.TORCH_AUTOCONTRAST: F.autocontrast,
            Op.TORCH_BLUR: F.gaussian_blur,
        }
        image = functions[code](image, *values)
    out: Pixels = image.permute(1, 2, 0).numpy()
    return out
