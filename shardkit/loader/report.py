"""Measures where a loader's time goes, from clocks that are read a few times an image."""

import contextlib
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from time import perf_counter
from typing import Any

from shardkit.loader.workers.messages import ON_GPU

_STARVED = 0.05  # the share of waiting above which the loader, and not the model, sets the pace
_HELD_UP = 0.25  # the share of the loop's time spent waiting for reads, above which storage can be to blame


@dataclass(frozen=True)
class Report:
    """An account of a run so far. `print` it, or read its attributes.

    Attributes:
        images: The images that the loop has taken.
        images_per_second: The loop's rate, start-up aside.
        waited: The share of the loop's time that it waited for batches.
        bottleneck: "storage", "decode", "transform" or "transfer"; "model" if the loop hardly waited; None before
            the second batch.
        rates: The images a second that each stage could sustain. Idle stages are left out.
        microseconds: Each phase's time an image.
        skipped: The damaged samples that on_error="skip" left out.
        advice: What might help the bottleneck.
        slowest_step: The name of the slowest step that workers run, if they run any.
        looks: For each step that looks at the pixels: the `share` of images for which it does, the share that it
            needs `whole`, and the `microseconds` that its looks take for each image of the run.
        on_gpu: The share of images that the GPU decoded and transformed from end to end.
        off_gpu: The shares of the others, by the reason. It is empty without a GPU.
    """

    images: int
    images_per_second: float
    waited: float
    bottleneck: str | None
    rates: dict[str, float]
    microseconds: dict[str, float]
    skipped: int
    advice: list[str]
    slowest_step: str | None
    looks: dict[str, dict[str, float]]
    on_gpu: float
    off_gpu: dict[str, float]

    def to_dict(self) -> dict[str, Any]:
        """The attributes, as plain JSON values."""
        return asdict(self)

    def __str__(self) -> str:
        if self.bottleneck is None:
            return "Nothing has been measured yet. Ask again after a few batches."
        lines = [
            f"{self.images:,} images at {self.images_per_second:,.0f} a second; the loop waited "
            f"{self.waited:.0%} of its time. Bottleneck: {self.bottleneck}.",
            *(
                f"  {stage:<10}could sustain {rate:>11,.0f} images a second"
                for stage, rate in self.rates.items()
            ),
        ]
        if self.slowest_step:
            lines.append(f"The slowest step in the workers is {self.slowest_step}.")
        lines += describe_looks(self.looks) + describe_routes(self.on_gpu, self.off_gpu)
        if self.skipped:
            lines.append(f"{self.skipped:,} damaged samples were skipped.")
        return "\n".join([*lines, *self.advice])


def describe_looks(looks: Mapping[str, Mapping[str, float]]) -> list[str]:
    return [
        f"{step} looks at the pixels of {cost['share']:.0%} of images, so the steps before it run then and there: "
        f"{cost['microseconds']:,.0f} µs an image."
        + " It needs the whole image decoded; a crop before it would spare that."
        * bool(cost["whole"])
        for step, cost in looks.items()
    ]


def describe_routes(on_gpu: float, off_gpu: Mapping[str, float]) -> list[str]:
    reasons = "".join(f"; {share:.0%} did not: {reason}" for reason, share in off_gpu.items())
    return [f"{on_gpu:.0%} of images ran on the GPU{reasons}."] if on_gpu or off_gpu else []


def look_costs(looks: Mapping[str, Any], images: int) -> dict[str, dict[str, float]]:
    """From the sums that workers keep."""
    return {
        step: {"share": count / images, "whole": whole / images, "microseconds": 1e6 * seconds / images}
        for step, sums in looks.items()
        for count, whole, seconds in [map(float, sums)]
    }


class Meter:
    """Adds up each phase's time. Only reads come from several threads, so only they take the lock."""

    def __init__(self) -> None:
        self.workers = 1
        self.skipped = 0
        self.routes: Counter[Any] = Counter()  # as `Result.routes`
        self._seconds: dict[str, float] = defaultdict(float)
        self._images: dict[str, int] = defaultdict(int)
        self._steps: dict[str, float] = defaultdict(float)
        self._looks: dict[str, Any] = defaultdict(float)
        self._reads = 0
        self._reading_since = 0.0
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def reading(self, images: int) -> Iterator[None]:
        """Storage is busy while any read is in flight, however many are."""
        with self._lock:
            self._reading_since = self._reading_since if self._reads else perf_counter()
            self._reads += 1
        try:
            yield
        finally:
            with self._lock:
                self._reads -= 1
                now = perf_counter()
                self.add({"read": now - self._reading_since}, images)
                self._reading_since = now

    def add(self, seconds: Mapping[str, float], images: int) -> None:
        for phase, spent in seconds.items():
            self._seconds[phase] += spent
            self._images[phase] += images

    def drain(self) -> list[tuple[str, float, int]]:
        """What was added since the last call, for another process's `merge`."""
        with self._lock:
            return [
                (phase, self._seconds.pop(phase), self._images.pop(phase)) for phase in list(self._seconds)
            ]

    def merge(self, drained: list[tuple[str, float, int]]) -> None:
        for phase, seconds, images in drained:
            self.add({phase: seconds}, images)

    def add_steps(self, seconds: Mapping[str, float], looks: Mapping[str, Any]) -> None:
        for step, spent in seconds.items():
            self._steps[step] += spent
        for step, cost in looks.items():
            self._looks[step] += cost

    def looks(self) -> dict[str, dict[str, float]] | None:
        """None before the first batch."""
        images = self._images["total"]
        return look_costs(dict(self._looks), images) if images else None

    def reset(self) -> None:
        self._steps.clear()
        self._looks.clear()
        self.routes.clear()
        self._seconds.clear()
        self._images.clear()

    def report(self, advice: Mapping[str, list[str]]) -> Report:
        """`advice` has what might help each bottleneck."""
        each = defaultdict(
            float, {p: s / n for p, s in dict(self._seconds).items() if (n := self._images[p])}
        )
        steps = dict(self._steps)
        in_worker = ("checksum", "splice", "decode", "resize", "transform")
        each["other"] = max(each["total"] - sum(each[phase] for phase in in_worker), 0)
        cost = {
            "storage": each["read"],
            "decode": (each["total"] - each["transform"]) / self.workers,
            "transform": each["transform"] / self.workers,
            "transfer": each["transfer"],
        }
        loop = each["waited"] + each["model"]
        waited = each["waited"] / loop if loop else 0.0
        # Decoding and transforms share the workers, so the two limit together.
        workers = max("decode", "transform", key=cost.__getitem__)
        # A read that waits for a busy core looks slow, so blame storage only if batches waited for reads.
        held_up = self._seconds["unread"] > _HELD_UP * (self._seconds["waited"] + self._seconds["model"])
        limits = {
            "storage": cost["storage"] * held_up,
            workers: cost["decode"] + cost["transform"],
            "transfer": cost["transfer"],
        }
        bottleneck = max(limits, key=limits.__getitem__) if waited > _STARVED else "model"
        shares = {route: count / self.routes.total() for route, count in self.routes.most_common() if count}
        return Report(
            images=self._images["served"],
            images_per_second=1 / loop if loop else 0.0,
            waited=waited,
            bottleneck=bottleneck if loop else None,
            rates={stage: 1 / seconds for stage, seconds in cost.items() if seconds},
            microseconds={phase: 1e6 * each[phase] for phase in ("read", *in_worker, "other", "transfer")},
            skipped=self.skipped,
            advice=advice[bottleneck] if loop else [],
            slowest_step=max(steps, key=steps.__getitem__, default=None),
            looks=self.looks() or {},
            on_gpu=shares.pop(ON_GPU, 0.0),
            off_gpu=shares,
        )
