"""Counts over written samples."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from shardkit.shards.format.manifest import ImageSummary
from shardkit.sources.sample import Problem
from shardkit.writer.prepare import Prepared

_COMMON = 5


@dataclass
class Tally:
    samples: int = 0
    skipped: list[Problem] = field(default_factory=list)
    classes: Counter[int] = field(default_factory=Counter)
    sizes: Counter[tuple[int, int]] = field(default_factory=Counter)
    encodings: Counter[str] = field(default_factory=Counter)
    events: Counter[str] = field(default_factory=Counter)

    @property
    def consumed(self) -> int:
        return self.samples + len(self.skipped)

    def add(self, sample: Prepared) -> None:
        self.samples += 1
        self.sizes[sample.size] += 1
        self.encodings[next(iter(sample.members))] += 1
        for number in sample.classes:
            self.classes[number] += 1
        if sample.members.get("seek"):
            self.events["indexed"] += 1
        if sample.events:
            self.events.update(sample.events)

    def merge(self, other: "Tally") -> None:
        self.samples += other.samples
        self.skipped += other.skipped
        self.classes.update(other.classes)
        self.sizes.update(other.sizes)
        self.encodings.update(other.encodings)
        self.events.update(other.events)

    def images(self) -> ImageSummary:
        heights, widths = zip(*self.sizes)
        common = sorted(self.sizes.items(), key=lambda item: (-item[1], item[0]))[:_COMMON]
        return ImageSummary(
            smallest=(min(heights), min(widths)),
            largest=(max(heights), max(widths)),
            common=[(*size, count) for size, count in common],
            encodings=dict(sorted(self.encodings.items())),
            sixteen_bit=self.events["sixteen_bit"],
            indexed=self.events["indexed"],
        )

    def to_plain(self) -> dict[str, Any]:
        return {**vars(self), "classes": list(self.classes.items()), "sizes": list(self.sizes.items())}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Tally":
        return cls(
            samples=int(plain["samples"]),
            skipped=[Problem(*problem) for problem in plain["skipped"]],
            classes=Counter(dict(plain["classes"])),
            sizes=Counter({(height, width): count for (height, width), count in plain["sizes"]}),
            encodings=Counter(plain["encodings"]),
            events=Counter(plain["events"]),
        )
