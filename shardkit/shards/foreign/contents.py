"""What a scan found in a set of foreign tars, from which their fields and classes follow."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from shardkit.shards.foreign.keys import IMAGES
from shardkit.shards.foreign.members import MOST_CLASSES, ExtensionStats, Label

_MOST_NAMES = 100_000  # With more, they are captions or ids.


class Choices(NamedTuple):
    """What the user of `write` may say of a tar's members."""

    image: str = ""  # the role or the extension of each sample's image
    label: str = ""  # the key in a .json member that holds the class
    pairs: tuple[tuple[str, str], ...] = ()  # each paired image's name, and its role or extension

    @property
    def label_key(self) -> str:
        return self.label or "label"


class Labels(NamedTuple):
    """The labels in one kind of member."""

    numbered: int = 0  # samples
    highest: int = -1
    named: Mapping[str, int] = {}  # the samples of each label that is text

    @staticmethod
    def of(labels: Sequence[Label | None]) -> "Labels":
        if any(isinstance(label, str) for label in labels):  # Among names, 747 may be one.
            labels = [label if label in (None, -1) else str(label) for label in labels]
        numbers = [label for label in labels if isinstance(label, int)]
        named = Counter(label for label in labels if isinstance(label, str))
        return (
            Labels(len(numbers), max(numbers, default=-1), named) if len(named) <= _MOST_NAMES else Labels()
        )

    @staticmethod
    def joined(tars: Iterable["Labels"]) -> "Labels":
        numbered, highest, named = 0, -1, Counter[str]()
        for tar in tars:
            numbered, highest = numbered + tar.numbered, max(highest, tar.highest)
            named.update(tar.named)
        return Labels(numbered, highest, named)

    @property
    def samples(self) -> int:
        return self.numbered + sum(self.named.values())

    @property
    def has_names(self) -> bool:
        return any(_number_in(name) is None for name in self.named)

    def classes(self) -> tuple[list[str], dict[str, int] | None]:
        """The classes, and the number of each label that is text; None where numbers are no labels.

        Where most labels are numbers, in text or not, each keeps its value and any names follow.
        """
        digits = {name: number for name in self.named if (number := _number_in(name)) is not None}
        if 2 * (self.numbered + sum(map(self.named.__getitem__, digits))) <= self.samples:
            return sorted(self.named), None
        count, names = max([self.highest, *digits.values()]) + 1, sorted(self.named.keys() - digits.keys())
        return [*map(str, range(count)), *names], digits | {name: n for n, name in enumerate(names, count)}


class Contents(NamedTuple):
    extensions: dict[str, ExtensionStats]  # of every extension but the image's
    images: Sequence[str] = ()  # the extensions of the samples' images
    # By extension, the `Glance.bands` of further pictures and arrays, and these words for what else any of them is:
    # "scaled" to a multiple or a fraction of its image, "unfit" for any other size, and "by grey" for beside a grey
    # image.
    maps: Mapping[str, Sequence[str]] = {}
    labels: Mapping[str, Labels] = {}  # by extension: "cls" and "json"
    folders: int = 1  # the most folders of images in one tar

    @staticmethod
    def joined(tars: Sequence["Contents"]) -> "Contents":
        extensions: dict[str, ExtensionStats] = defaultdict(ExtensionStats)
        maps: dict[str, set[str]] = defaultdict(set)
        for tar in tars:
            for extension, stats in tar.extensions.items():
                extensions[extension] = stats.merged(extensions[extension])
                maps[extension].update(tar.maps.get(extension, ()))
        return Contents(
            dict(extensions),
            sorted({extension for tar in tars for extension in tar.images}),
            {extension: sorted(words) for extension, words in maps.items() if words},
            {x: Labels.joined(tar.labels.get(x, Labels()) for tar in tars) for x in ("cls", "json")},
            max(tar.folders for tar in tars),
        )

    def label_member(self, samples: int, choices: Choices) -> str:
        """The extension of the members that hold the labels, if most of them do."""
        if "cls" in self.extensions:
            return "cls" if 2 * self.labels["cls"].samples > self.extensions["cls"].members else ""
        return "json" if 2 * self.labels["json"].samples > (0 if choices.label else samples) else ""

    def has_class_folders(self, samples: int) -> bool:
        """Whether there are only images, in several folders. A few may share a name, as a.jpg and a.png do."""
        rest = self.extensions.items()
        return self.folders > 1 and all(x in IMAGES and 2 * stats.members < samples for x, stats in rest)


def _number_in(name: str) -> int | None:
    is_number = name == "-1" or (name.isascii() and name.isdigit() and int(name) < MOST_CLASSES)
    return int(name) if is_number else None
