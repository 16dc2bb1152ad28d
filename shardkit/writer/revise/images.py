"""The images of a dataset that shardkit wrote, for annotations to name as they would name files."""

from collections import defaultdict
from pathlib import Path

from shardkit.errors import OptionError, ShardkitError
from shardkit.fields.move import Frame
from shardkit.images.codecs import image_size
from shardkit.sources.files.listing import Listing, is_yaml, list_folder
from shardkit.sources.files.matcher import ImageMatcher
from shardkit.sources.files.text import Fault
from shardkit.sources.options import SourceOptions
from shardkit.sources.sample import UNRECORDED, Sample, Source, read_image
from shardkit.sources.values.shapes import ClassMask


class StoredImages(ImageMatcher):
    """Each is called by its `filename`, or SPLIT/filename if several splits have that one.

    Every other file, such as a mask or a list of classes, is looked for around the annotations.
    """

    def __init__(self, dataset: Source, name: str, options: SourceOptions, scratch: Path) -> None:
        splits = defaultdict(set)
        for split, samples in dataset.splits.items():
            for sample in samples:
                splits[sample.filename].add(split)
        self.samples: dict[str, list[Sample]] = defaultdict(list)
        for split, samples in dataset.splits.items():
            for sample in samples:
                is_shared = len(splits[sample.filename]) > 1
                self.samples[f"{split}/" * is_shared + sample.filename].append(sample)
        self.may_be_resized = any(sample.origin for own in dataset.splits.values() for sample in own)
        path = options.annotations if isinstance(options.annotations, Path) else Path(options.masks or "")
        root = path if path.is_dir() else path.parent
        listing = (
            list_folder(root) if is_yaml(path) else Listing(scratch)
        )  # YOLO's labels lie around its YAML.
        super().__init__(root, listing=Listing(listing.root, sorted(self.samples), listing.others))
        self._disk, self.top = ImageMatcher(root, anywhere=True), name
        self._annotated_on = options.annotated_on or ""
        self.only_numbers = True  # whether every name that was looked for could be a sample's index

    def path(self, relative: str) -> str:
        return self._disk.path(relative)

    def relative(self, path: str) -> str:
        return self._disk.relative(path)

    def find(self, stated: str, file: str, *, mask: bool = False) -> str:
        if mask:
            return self._disk.find(stated, file, mask=True)
        self.only_numbers = self.only_numbers and stated.isdecimal() and int(stated) < len(self.samples)
        return super().find(stated, file)

    def sizes(self, image: str) -> list[tuple[int, int]]:
        frames = self._frames(self.samples[image][0])
        # A reader that must choose takes the first or the last.
        order = (self._annotated_on, "upright", "shards", "stored", self._annotated_on)
        return [frames[name][:2] for name in order if name in frames]

    def copies(self, image: str) -> list[Sample]:
        """The samples of this name. Several must hold one image, as those with a caption each do."""
        samples = self.samples[image]
        if len(samples) > 1 and len({read_image(sample.image) for sample in samples}) > 1:
            raise Fault(
                f"{len(samples)} different images have this filename. Write them with names that differ."
            )
        return samples

    def drawn_on(self, sample: Sample, update: Sample) -> Frame:
        """The image that an update's boxes and masks are measured on: the source's, or the one in the shards."""
        frames, stated = self._frames(sample), update.stated_size
        size, annotated_on = frames["shards"][:2], self._annotated_on
        if isinstance(update.values.get("mask"), ClassMask) and not annotated_on:
            stated = None  # Runs of pixels have no size of their own.
        if not update.values.get("boxes") and "mask" not in update.values:
            return frames["shards"]
        if sample.origin == UNRECORDED:
            if annotated_on == "stored" or not (stated or update.relative_boxes or annotated_on == "shards"):
                raise OptionError(
                    f"{self.top} does not record whether its images, such as {sample.filename}, were resized or "
                    "turned. If the annotations fit the images as they are in the shards, pass --annotated-on "
                    "shards. If not, write the dataset from its source."
                )
            if stated and (annotated_on == "upright" or _is_shrunk(size, stated)):
                frames["upright"] = Frame(*stated, 1)
        fitting = {name: frame for name, frame in frames.items() if stated in (None, frame[:2])}
        if stated and not fitting:
            sizes = " or ".join(dict.fromkeys(f"{f.height}x{f.width}" for f in frames.values()))
            raise Fault(
                f"its annotations are for a {stated[0]}x{stated[1]} image, and it is {sizes} (height x width). "
                "Export them again for this image."
            )
        if annotated_on in fitting:
            return fitting[annotated_on]
        if len({frame.orientation if update.relative_boxes else frame for frame in fitting.values()}) > 1:
            turned = ", or stored if its EXIF turn was ignored" * (frames["stored"].orientation != 1)
            raise ShardkitError(
                f"{sample.filename} was resized or turned when it was written, and nothing shows which image was "
                f"annotated. Pass --annotated-on shards for the one in the shards, or upright for the source's{turned}."
            )
        return next(iter(fitting.values()))

    def _frames(self, sample: Sample) -> dict[str, Frame]:
        """By the names of --annotated-on."""
        own = Frame(*image_size(read_image(sample.image), upright=True) or (0, 0), 1)
        if (origin := sample.origin or own) == UNRECORDED:
            return {"shards": own}
        return {"shards": own, "upright": Frame(*origin.upright, 1), "stored": origin}


def _is_shrunk(size: tuple[int, int], full: tuple[int, int]) -> bool:
    """Whether `--resize N` could have made this size of the full one."""
    return size[0] < full[0] and abs(size[0] * full[1] - size[1] * full[0]) < max(full)
