"""Class-id masks from image files and from arrays: pairs them with their images and checks them."""

import os
import re
import zlib
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from shardkit.errors import DamageError, ShardkitError, counted, some
from shardkit.images.pillow import MAX_PIXELS, open_image
from shardkit.sources.collected import Annotation, Collected
from shardkit.sources.files import naming
from shardkit.sources.files.listing import Listing, ending, find_images, opened
from shardkit.sources.files.matcher import ImageMatcher
from shardkit.sources.files.naming import folder_of, name_of, stem_of
from shardkit.sources.files.text import Fault, read_text
from shardkit.sources.values.shapes import ShapeMask

Colour = tuple[int, int, int]
_MASK_SUFFIX = re.compile(r"(?i)[_. -](?:masks?|seg|segmentation|labels?|labelids|gt|l)$")
_CITYSCAPES = re.compile(r"_gt(?:Fine|Coarse)_(labelIds|labelTrainIds|instanceIds|instanceTrainIds|color)$")
_CITYSCAPES_ORDER = ("labelIds", "labelTrainIds", "instanceIds", "instanceTrainIds", "color")
_NO_DEFECT = re.compile(r"(?i)good|ok|normal|negatives?|no[_ -]?defects?|defect[_ -]?free")
_JPEG_ENDINGS = ("jpg", "jpeg")
_MOST_PIXELS_TO_SCAN = 1 << 28


@dataclass(frozen=True, slots=True)
class MaskFile:
    """Reads a mask image when a worker calls it."""

    path: str
    version: tuple[int, int] = (0, 0)  # size and time, so that a continued write notices a changed file
    colours: tuple[Colour, ...] = ()  # by id, where masks are in colour

    def __call__(self, height: int, width: int) -> NDArray[Any]:
        try:
            image = open_image(Path(self.path).read_bytes(), max_pixels=max(MAX_PIXELS, height * width))
            if image.size == (width, height):
                image.load()
        except (DamageError, OSError, ValueError, SyntaxError) as error:
            raise Fault(f"the mask {self.path} cannot be read ({error}). Replace it.") from None
        if image.size != (width, height):
            raise Fault(wrong_size(f"the mask {self.path}", image.size[::-1], (height, width)))
        return self._ids(image)

    def _ids(self, image: Image.Image) -> NDArray[Any]:
        if image.mode in ("RGB", "RGBA") and self.colours:
            packed = np.asarray(image.convert("RGB"), np.int32) @ np.array((1 << 16, 1 << 8, 1), np.int32)
            known = np.array([r << 16 | g << 8 | b for r, g, b in self.colours])
            order = np.argsort(known)
            return order.astype(np.uint8)[np.searchsorted(known[order], packed).clip(max=len(known) - 1)]
        pixels = np.asarray(image)
        return _as_ids(pixels[..., 0] if pixels.ndim == 3 else pixels, f"the mask {self.path}")


@dataclass(frozen=True, slots=True)
class PackedMask:
    """A mask that came as an array or as nested lists, compressed so that thousands fit in memory."""

    size: tuple[int, int]
    dtype: str
    pixels: bytes

    @classmethod
    def of(cls, pixels: NDArray[Any]) -> "PackedMask":
        ids = _as_ids(pixels, "the mask")
        return cls((ids.shape[0], ids.shape[1]), ids.dtype.str, zlib.compress(ids.tobytes(), 1))

    def __call__(self, height: int, width: int) -> NDArray[Any]:
        if tuple(self.size) != (height, width):
            raise ShardkitError(wrong_size("its mask", self.size, (height, width)))
        return np.frombuffer(zlib.decompress(self.pixels), self.dtype).reshape(self.size).copy()


def _as_ids(pixels: NDArray[Any], what: str) -> NDArray[Any]:
    if pixels.dtype.kind == "b":
        return (pixels.view(np.uint8) != 0).view(np.uint8)  # Pillow stores True as 255
    if pixels.dtype.kind == "u" and pixels.itemsize <= 2:
        return np.ascontiguousarray(pixels, f"=u{pixels.itemsize}")
    if not (pixels.min() >= 0 and pixels.max() < 1 << 16) or (
        pixels.dtype.kind == "f" and (pixels % 1).any()
    ):
        raise Fault(f"{what} holds values that are not class ids: not whole numbers from 0 to 65535. Fix it.")
    return pixels.astype(np.uint8 if pixels.max() < 256 else np.uint16)


def wrong_size(what: str, size: tuple[int, ...], image: tuple[int, int]) -> str:
    return (
        f"{what} is {size[0]}x{size[1]} and its image is {image[0]}x{image[1]} (height x width). "
        "Save it at the image's size."
    )


def match_size(collected: Collected, annotation: Annotation, size: tuple[int, int], what: str) -> None:
    """Check a mask's size against its image's header, and keep it: it tells which way up the mask is."""
    try:
        sizes = collected.sizes(annotation)
    except Fault:
        return  # The writer reports files that cannot be read.
    if annotation.size in sizes:
        sizes = [annotation.size]
    if size not in sizes:
        raise Fault(wrong_size(what, size, sizes[0]))
    annotation.size = annotation.size or size


def separate_masks(listing: Listing, given: Path | None) -> list[str]:
    """Take the masks out of a listing and return their paths. Without --masks, only clear cases count."""
    if given is None:
        masks = {path for path in listing.images if naming.in_mask_folder(folder_of(path))}
        others = {folder_of(path) for path in listing.images if path not in masks}
        plain = all(
            not f or naming.is_image_folder(name_of(f[:-1])) or naming.split_of_folder(f) for f in others
        )
        stems = {stem_of(path) for path in listing.images if path not in masks}
        paired = sum(not stems.isdisjoint(_image_stems(path)) for path in masks)
        if not plain or 2 * paired <= len(masks):
            return []
        return listing.take_images(masks)
    pattern = "*"
    if "*" in given.name:
        given, pattern = given.parent, given.name
    if not given.is_dir():
        raise ShardkitError(f"--masks {given} is not a folder. Give the folder that holds the mask images.")
    found, root, folder = find_images(given), listing.root.resolve(), given.resolve()
    inside = next((f for f in listing.folders if (listing.root / f).resolve() == folder), None)
    holds_all = inside is not None and all(path.startswith(inside) for path in listing.images)
    are_mixed = holds_all or root.is_relative_to(folder)  # the masks lie among the images
    if are_mixed and pattern == "*":
        photos = {stem_of(path) for path in found if ending(path) in _JPEG_ENDINGS}
        found = [
            p
            for p in found
            if _MASK_SUFFIX.search(stem_of(p)) or (ending(p) == "png" and stem_of(p) in photos)
        ]
    if not (chosen := [path for path in found if fnmatchcase(name_of(path), pattern)]):
        raise ShardkitError(f"--masks {given} holds no masks. Each is named as its image, or NAME_mask.png.")
    if inside is not None:
        listing.take_images({inside + path for path in (chosen if are_mixed else found)})
    return [os.path.join(given if inside is None else listing.root / inside, path) for path in chosen]


def _image_stems(mask: str) -> list[str]:
    """What the image of this mask may be called, without its extension."""
    stem = stem_of(mask)
    others = [re.sub("(?i)mask", word, stem) for word in ("image", "img", "sat")]
    cityscapes = _CITYSCAPES.sub("_leftImg8bit", stem)
    return list(dict.fromkeys((stem, _MASK_SUFFIX.sub("", stem), *others, cityscapes)))


def pair_masks(matcher: ImageMatcher, masks: list[str]) -> tuple[dict[str, list[str]], list[str]]:
    """The masks of each image, and those that have no image."""
    paired: dict[str, list[str]] = {}
    alone = []
    for mask in masks:
        found = next(
            filter(None, (matcher.beside(mask, s) for s in _image_stems(matcher.relative(mask)))), []
        )
        for image in found:
            paired.setdefault(image, []).append(mask)
        if not found:
            alone.append(mask)
    return paired, alone


def attach_mask_files(collected: Collected, masks: list[str]) -> None:
    kinds = {mask: match[1] for mask in masks if (match := _CITYSCAPES.search(stem_of(mask)))}
    if len(set(kinds.values())) > 1:
        best = min(kinds.values(), key=_CITYSCAPES_ORDER.index)
        masks = [mask for mask in masks if kinds.get(mask, best) == best]
        collected.note(f"The masks are the *_{best} files. For others, pass --masks 'FOLDER/*_ENDING.png'")
    paired, alone = pair_masks(collected.matcher, masks)
    if not paired:
        raise ShardkitError(
            f"no mask, such as {masks[0]}, is named after an image under {collected.matcher.top}. "
            "Name each as its image, or NAME_mask.png."
        )
    owner, sound = dict[str, str](), 0
    for annotation in collected.annotations:
        found = paired.get(annotation.image, [])
        if len(found) > 1:
            collected.reject(
                annotation, f"it has the masks {' and '.join(found[:2])}. Pass --masks with one folder."
            )
        elif found and owner.setdefault(found[0], annotation.image) != annotation.image:
            collected.reject(
                annotation,
                f"the mask {found[0]} could also be that of {owner[found[0]]}. Rename one, or if the two are a "
                "pair, pass --pair NAME=FOLDER.",
            )
        elif found:
            annotation.mask = MaskFile(found[0])
        elif not annotation.mask and any(map(_NO_DEFECT.fullmatch, annotation.image.split("/")[:-1])):
            annotation.mask, sound = ShapeMask(()), sound + 1
    if sound:
        collected.note(
            f"{counted(sound, 'image')} with no mask, in folders such as good/, given one of all 0"
        )
    if alone:
        collected.note(f"Left out {counted(len(alone), 'mask')} with no image: {some(map(name_of, alone))}")


def check_mask_files(collected: Collected) -> None:
    """Check each file's size and kind, and give the colours of RGB masks their ids."""
    colours: dict[str, set[Colour]] = {}  # by file
    files = [
        (annotation, annotation.mask)
        for annotation in collected.good()
        if isinstance(annotation.mask, MaskFile)
    ]
    for annotation, mask in files:
        with collected.checking(annotation), opened(mask.path) as image:
            if image.format in ("JPEG", "MPO"):
                raise Fault(f"the mask {mask.path} is a JPEG, which blurs ids. Save the masks as PNG.")
            match_size(collected, annotation, image.size[::-1], f"the mask {mask.path}")
            if image.mode in ("RGB", "RGBA"):
                colours[mask.path] = _colours_in(image, mask.path)
            elif image.mode not in ("1", "L", "LA", "P", "PA", "F") and not image.mode.startswith("I"):
                raise Fault(f"the mask {mask.path} is {image.mode}. Save it as a grey or palette PNG.")
    files = [(annotation, mask) for annotation, mask in files if not annotation.rejected]
    palette = _palette(collected, colours, [mask.path for _, mask in files])
    for annotation, mask in files:
        status = os.stat(mask.path)
        annotation.mask = replace(mask, version=(status.st_size, status.st_mtime_ns), colours=palette)


def _colours_in(image: Image.Image, path: str) -> set[Colour]:
    if image.width * image.height > _MOST_PIXELS_TO_SCAN:
        raise Fault(f"the mask {path} is too large to read in colour. Save it as a grey or palette PNG.")
    found: Any = image.convert("RGB").getcolors(256)
    if found is None:
        raise Fault(
            f"the mask {path} has over 256 colours, so they are not classes. Save it without smoothing."
        )
    if len(found) == 1 and image.mode == "RGBA" and len(set(image.getchannel("A").getextrema())) > 1:
        raise Fault(f"the mask {path} is drawn only in its alpha channel. Save it as a grey or palette PNG.")
    return {colour for _, colour in found}


def _palette(collected: Collected, colours: dict[str, set[Colour]], paths: list[str]) -> tuple[Colour, ...]:
    """The colours by id, or none where the masks are grey."""
    used = set().union(*colours.values())
    for path in collected.class_files() if used else ():
        listed = [(int(r), int(g), int(b)) for r, g, b in re.findall(r":(\d+),(\d+),(\d+):", read_text(path))]
        if used <= set(listed) and len(listed) < 256:  # CVAT's labelmap.txt
            return tuple(listed)
    if all(r == g == b for r, g, b in used):
        return ()
    if plain := next((path for path in paths if path not in colours), None):
        raise ShardkitError(f"{min(colours)} is an RGB mask and {plain} holds ids. Save all masks one way.")
    palette = tuple(sorted(used | {(0, 0, 0)}))
    if len(palette) > 255:
        raise ShardkitError(
            f"the masks, such as {min(colours)}, have {len(palette):,} colours between them, so these are "
            "not classes. Save them as grey or palette PNGs."
        )
    ids = (f"{number} = #{r:02x}{g:02x}{b:02x}" for number, (r, g, b) in enumerate(palette))
    collected.numbered_colours = True
    collected.note(f"The masks are RGB, so their colours were numbered: {', '.join(ids)}")
    return palette
