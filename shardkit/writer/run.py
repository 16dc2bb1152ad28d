"""One run of a job: check, claim the destination, pack, and commit."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass

from shardkit.errors import ShardkitError, counted, some
from shardkit.shards.format.manifest import MANIFEST_NAME
from shardkit.shards.format.side_files import side_files
from shardkit.sources.files.naming import family
from shardkit.sources.sample import Problem, Source
from shardkit.writer.destination import Destination
from shardkit.writer.job import Job, Split
from shardkit.writer.options import Recipe
from shardkit.writer.packer import Packer, put
from shardkit.writer.prepare import Prepared, Preparer, encoders
from shardkit.writer.summary import COUNTS, BadSourceError, Summary, refusal
from shardkit.writer.tasks import Crew


@dataclass
class Run:
    source: Source
    job: Job
    recipe: Recipe
    crew: Crew
    destination: Destination
    shard_size: int
    skip: bool

    def complete(self) -> Summary:
        self._check_annotations()
        try:
            self.destination.claim(self.job, self.source.roots, self._rehearse)
            packers, continued = {}, 0
            for split in self.job.splits:
                packers[split.name], recovered = self._pack(split)
                continued += recovered
            if not any(packer.shards for packer in packers.values()):
                raise refusal(self._skipped(packers.values()), can_skip=False)
            self._commit({name: packer for name, packer in packers.items() if packer.shards})
            self.destination.release()
        except BaseException as error:
            kept = False
            with contextlib.suppress(ShardkitError):
                kept = self.destination.abandon()
            if kept and isinstance(error, ShardkitError):
                how = (
                    "--on-error skip continues after them, and a changed source needs --overwrite"
                    if isinstance(error, BadSourceError)
                    else "the same command continues after them"
                )
                error.args = (f"{error}\nThe finished shards are kept: {how}.",)
            raise
        return self._summary(packers, continued)

    def _check_annotations(self) -> None:
        """What the source found, and what only the images' sizes can show, all in one error."""
        problems = list(self.source.problems)
        if not self.job.splits:
            raise refusal(problems, can_skip=False)
        if self.skip:
            return
        if any(kind.geometric for kind in self.source.fields.values()):
            problems += filter(None, self._verdicts(Preparer.check_annotations))
        if problems:
            raise refusal(problems)

    def _rehearse(self) -> None:
        """An image that fails after the old dataset has gone would leave the user with neither."""
        problems = []
        with contextlib.closing(self._verdicts(Preparer.rehearse)) as verdicts:
            for problem in verdicts:
                if problem:
                    problems.append(problem)
                elif self.skip:
                    return
        if problems:
            raise refusal(problems, can_skip=not self.skip)

    def _verdicts(self, step: Callable[..., list[Problem | None]]) -> Generator[Problem | None, None, None]:
        for split in self.job.splits:
            yield from self.crew.run(
                functools.partial(step, self._preparer(split)), self.job, split, "checking"
            )

    def _preparer(self, split: Split) -> Preparer:
        return Preparer(self.recipe, split.fields, encoders())

    def _pack(self, split: Split) -> tuple[Packer, int]:
        still_ours = functools.partial(self.destination.check_still_ours, split.name)
        packer = Packer(self.destination.folder.child(split.name), self.shard_size, still_ours)
        packer.recover()
        recovered = len(packer.shards)
        if packer.tally.skipped and not self.skip:
            raise refusal(packer.tally.skipped)
        work = self.crew.run(self._preparer(split).prepare, self.job, split, "writing", packer.tally.consumed)
        with contextlib.closing(work) as results:
            packer.pack(results if self.skip else _strictly(results))
        return packer, recovered

    def _commit(self, packers: dict[str, Packer]) -> None:
        """No split looks whole until all are."""
        classes, fields_of = self.source.classes, self.source.fields_of
        manifests = {name: packer.describe(classes, fields_of(name)) for name, packer in packers.items()}
        for path, data in side_files({name: packer.shards for name, packer in packers.items()}).items():
            put(self.destination.folder, path, data)
        for name, packer in packers.items():
            put(packer.folder, MANIFEST_NAME, manifests[name].to_json())

    def _skipped(self, packers: Iterable[Packer]) -> list[Problem]:
        return [*self.source.problems, *sorted(p for packer in packers for p in packer.tally.skipped)]

    def _untrained_classes(self, packers: dict[str, Packer]) -> Iterator[str]:
        used = {name: set(packer.tally.classes) for name, packer in packers.items()}
        training = [numbers for name, numbers in used.items() if family(name) == "train"]
        for name, numbers in used.items() if training else ():
            if lacking := [self.source.classes[number] for number in sorted(numbers.difference(*training))]:
                yield f"{name} has {counted(len(lacking), 'class')} that train lacks: {some(lacking, 6)}"

    def _summary(self, packers: dict[str, Packer], continued: int) -> Summary:
        tallies = [packer.tally for packer in packers.values()]
        shards = [shard for packer in packers.values() for shard in packer.shards]
        empty = [name for name in self.source.splits if name not in packers or not packers[name].shards]
        return Summary(
            destination=self.destination.folder.describe(),
            source=self.source.description,
            samples=sum(shard.nsamples for shard in shards),
            shards=len(shards),
            bytes=sum(shard.filesize for shard in shards),
            splits={name: packer.tally.samples for name, packer in packers.items() if name and packer.shards},
            classes=self.source.classes,
            fields={name: str(kind) for name, kind in self.source.fields.items()},
            counts={key: sum(tally.events[key] for tally in tallies) for key in COUNTS},
            notes=self.source.notes
            + list(self._untrained_classes(packers))
            + [f"The split {name!r} has no samples, so it has no folder." for name in empty],
            skipped=self._skipped(packers.values()),
            continued=continued,
        )


def _strictly(results: Iterator[Prepared | Problem]) -> Iterator[Prepared]:
    for result in results:
        if isinstance(result, Problem):
            raise refusal([result])
        yield result
