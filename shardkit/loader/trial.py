"""A loader that is run flat out to be measured, for `shardkit bench`."""

import itertools
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from shardkit.cores import usable_cores
from shardkit.loader import advice
from shardkit.loader.advice import Remedy
from shardkit.loader.report import Report
from shardkit.loader.webloader import WebLoader
from shardkit.shards.locate import Data
from shardkit.transforms.known import flatten, name_of


class Trial(WebLoader):
    def __init__(self, data: Data, **options: Any) -> None:
        super().__init__(data, shuffle=True, fields=("image",), world_size=1, **options)
        self.catalog, self.workers = self._prefetcher.setup.catalog, self._prefetcher.workers
        self.is_foreign = advice.is_foreign(self._prefetcher.setup)
        self.steps = self._prefetcher.setup.describe(None)  # where each step of the transform runs

    def measure(self, seconds: float, warm_up: float = 0) -> tuple[float, Report]:
        """Images a second, once every worker is up and the batches that they made meanwhile are used."""
        with self:
            batches = itertools.chain.from_iterable(itertools.repeat(self))
            for duration in (warm_up, seconds):
                self._prefetcher.meter.reset()
                start = perf_counter()
                for count, _ in enumerate(batches, 1):
                    if count >= 2 * self.workers + 4 and perf_counter() - start >= duration:
                        break
            elapsed, report = perf_counter() - start, self.report()
        return report.images / elapsed, report

    def remedies(self) -> Iterator[Remedy]:
        """Every change that is worth measuring."""
        plan = self._prefetcher.setup.plan
        if self.workers < usable_cores():
            yield Remedy(f"num_workers={usable_cores()}", {}, {"num_workers": usable_cores()})
        if crop := plan.late_crop:
            first = plan.rest[0]
            steps = flatten(self._prefetcher.setup.config.transform)
            steps.insert(0, steps.pop(steps.index(crop)))
            yield Remedy(f"move {name_of(crop)} before {name_of(first)}", {}, {"transform": steps})
        yield from advice.remedies(self._prefetcher.setup)
