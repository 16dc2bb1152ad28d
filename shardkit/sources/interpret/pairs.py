"""Finds each image's pairs: in a folder, by name, or where a column says."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from PIL import Image

from shardkit.errors import OptionError, ShardkitError, counted, some
from shardkit.fields.pairs import multiple_of
from shardkit.sources.collected import Annotation, Collected
from shardkit.sources.files.listing import list_folder, opened
from shardkit.sources.files.naming import folder_of, spelled, split_of_folder, stem_of
from shardkit.sources.files.text import Fault
from shardkit.sources.interpret.keys import keys_in

# Words that say which image of a sample a file is. KITTI's cameras are image_2 and image_3.
_ROLE = re.compile(
    r"(?<![a-z])(?:masks?|ann|annotations?|labels?|gt(?:fine|coarse)?|(?:label|instance)(?:train)?ids|seg"
    r"|segmentations?|manual\d|training|image_0?[0-3](?=/)|images?|imgs?|photos?|rgb|sat|color|[lh][rq]|lrbi"
    r"|(?:low|high)(?:res)?|bicubic|inputs?|targets?|noisy|clean|blur|sharp|(?:left|right)(?:img8bit)?|sync"
    r"|depths?|disp(?:arity)?|before|after)(?![a-z])"
)
_SCALE = re.compile(r"_?x(?:[2348]|16)$")
_IMAGES_TO_TRY = 7
_MOST_PIXELS = 1 << 26
_MOST_OF_A_NAME = 6  # More images of one name are classes that number their files alike.


def refuse_halves(collected: Collected) -> None:
    """Refuse a folder in which most images have a mask or a second half, which would become samples too."""
    images, alike = collected.matcher.listing.images, defaultdict(list)
    tried = images[:: len(images) // _IMAGES_TO_TRY + 1]
    wanted = {_SCALE.sub("", _core(image)) for image in tried}
    ends = re.compile("|".join(re.escape(core.rpartition("_")[2]) for core in wanted))  # a quick first test
    for image in (image for image in images if ends.search(stem_of(image).lower())):
        alike[split_of_folder(folder_of(image)), _SCALE.sub("", _core(image))].append(image)
    found = []
    for image in tried:
        named = alike[split_of_folder(folder_of(image)), _SCALE.sub("", _core(image))]
        others = [other for other in named if other != image] if len(named) <= _MOST_OF_A_NAME else []
        found += [(image, other) for other in others if _are_halves(collected, image, other)][:1]
    if 2 * len(found) > len(tried):
        raise ShardkitError(
            f"in {collected.matcher.root}, {' and '.join(found[0])} look like an image and its mask, or the halves "
            "of a pair. For masks, pass --masks with their folder, and for a pair, --pair NAME=FOLDER. To write "
            "one half, give its folder as the source. "
            "If every image is a sample, pass --format folders or --format flat."
        )


def _core(path: str) -> str:
    """A name without the words that say which half it is."""
    return "_".join(re.findall(r"[^\W_]+", _ROLE.sub(" ", stem_of(path).lower())))


def _are_halves(collected: Collected, one: str, other: str) -> bool:
    """Class folders repeat names too, so it takes words such as `lr` and `hr`, a map, or a multiple in size."""
    ours, theirs = (set(_ROLE.findall(path.lower().rpartition(".")[0])) for path in (one, other))
    if (ours - theirs and theirs - ours) or (ours != theirs and folder_of(one) == folder_of(other)):
        return True
    if (
        set(one.split("/")) ^ set(other.split("/")) == {"A", "B"}
        and "C/" not in collected.matcher.listing.folders
    ):
        return True
    path = collected.matcher.path
    with suppress(Fault), opened(path(one)) as a, opened(path(other)) as b:  # The writer reports bad files.
        if a.size == b.size:
            return _is_map(a) != _is_map(b)
        return bool(multiple_of(a.size, b.size) or multiple_of(b.size, a.size))
    return False


def _is_map(image: Image.Image) -> bool:
    """Whether it is 16-bit, or is stored without loss and has few colours."""
    if image.format in ("JPEG", "MPO") or image.width * image.height > _MOST_PIXELS:
        return False
    return image.mode.startswith("I") or len(image.getcolors(32) or ()) > image.mode.startswith("RGB")


def separate_pairs(collected: Collected) -> dict[str, list[str]]:
    """The files of each pair that is given as a folder. They are no longer among the source's images."""
    listing, found = collected.matcher.listing, {}
    root = listing.root.resolve()
    for name, where in collected.options.paired.items():
        # A bare name is looked for at any depth, as in train/hr and val/hr.
        inside = {path for path in listing.images if f"/{Path(where).as_posix()}/" in f"/{path}"}
        if not inside and (folder := Path(where).expanduser()).is_dir():
            if (folder := folder.resolve()) == root:
                raise OptionError(f"--pair {name}: {where} is the source itself. Give the pairs' own folder.")
            if not folder.is_relative_to(root):
                found[name] = [os.path.join(folder, path) for path in list_folder(folder).images]
                collected.roots.append(folder)
                continue
            start = f"{folder.relative_to(root).as_posix()}/"
            inside = {path for path in listing.images if path.startswith(start)}
        if inside:
            found[name] = listing.take_images(inside)
    return found


def attach_pairs(collected: Collected, folders: dict[str, list[str]]) -> None:
    keys = keys_in(annotation.extra for annotation in collected.annotations)
    for name, where in collected.options.paired.items():
        if where not in keys and folders.get(name):
            _from_folder(collected, name, folders[name])
        elif spelled(where, keys) in keys:
            _from_column(collected, name, spelled(where, keys))
        else:
            raise OptionError(
                f"--pair {name}={where}: that is no folder of images, and no column"
                + (f". The columns are {some(keys, 20)}." if keys else ". Check the path.")
            )
        if collected.good() and not any(name in (a.pairs or ()) for a in collected.annotations):
            raise OptionError(
                f"--pair {name}={where}: nothing there goes with an image such as {collected.good()[0].image}. "
                "Give each pair its image's name."
            )


def _from_column(collected: Collected, name: str, key: str) -> None:
    for annotation in collected.annotations:
        with collected.checking(annotation):
            if stated := annotation.extra.pop(key, None):
                path = collected.matcher.find(str(stated).strip(), annotation.file)
                collected.accounted.add(path)
                _add(annotation, name, collected.matcher.path(path))


def _from_folder(collected: Collected, name: str, files: list[str]) -> None:
    by_stem, by_core, unscaled, unused = defaultdict(list), defaultdict(list), defaultdict(list), set(files)
    for file in files:
        by_stem[stem_of(Path(file).name)].append(file)
        by_core[core := _core(Path(file).name)].append(file)
        unscaled[_SCALE.sub("", core)].append(file)
    for annotation in collected.annotations:
        image, core = collected.matcher.path(annotation.image), _core(annotation.image)
        # A scale such as x4 is taken off one of the two names only, so that box2 never pairs with box3.
        rough = by_core.get(core) or by_core.get(_SCALE.sub("", core)) or unscaled.get(core)
        with collected.checking(annotation):
            if named := by_stem.get(stem_of(annotation.image)) or rough:
                _add(annotation, name, file := _nearest(image, named))
                unused.discard(file)
    if unused:
        names = some(Path(file).name for file in sorted(unused))
        collected.note(
            f'Left out {counted(len(unused), "image")} of "{name}" that no sample is named like: {names}'
        )


def _nearest(image: str, named: list[str]) -> str:
    """Of files with one name, the one that lies in the most folders named as the image's are."""
    if len(named) == 1:
        return named[0]
    folders = set(Path(os.path.abspath(image)).parent.parts)
    shared = [len(folders.intersection(Path(os.path.abspath(file)).parent.parts)) for file in named]
    best = [file for file, count in zip(named, shared) if count == max(shared)]
    if len(best) > 1:
        raise Fault(f"both {best[0]} and {best[1]} could be its pair. Remove one, or name its own folder.")
    return best[0]


def _add(annotation: Annotation, name: str, path: str) -> None:
    annotation.pairs = {**(annotation.pairs or {}), name: path}
