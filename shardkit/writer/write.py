"""`shardkit.write`, and the steps of a write from start to end."""

import contextlib
import functools
import os
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from shardkit.errors import OptionError, ShardkitError, SkippedWarning, counted, some, warn
from shardkit.images.depth import SAMPLE_SIZE, measure_white, white_for
from shardkit.images.pillow import MAX_PIXELS
from shardkit.native import warn_if_missing
from shardkit.options import one_of, parse_bytes, whole_number
from shardkit.shards.format.manifest import MANIFEST_NAME
from shardkit.shards.format.side_files import side_files
from shardkit.sources.files.naming import family
from shardkit.sources.open import open_source
from shardkit.sources.options import SourceOptions
from shardkit.sources.sample import Problem, Source, read_image
from shardkit.storage import open_folder
from shardkit.storage.folder import write_file
from shardkit.storage.local import LocalFolder, tells_of_a_failing_disk
from shardkit.storage.options import warn_of_unused
from shardkit.storage.scratch import scratch_folder
from shardkit.writer.annotations import ASSUMED_UPRIGHT, BOTH, note_on_frames
from shardkit.writer.destination import Destination
from shardkit.writer.job import Split, WriteJob, plan_job
from shardkit.writer.options import ImageOptions, check_image_options
from shardkit.writer.packer import Packer
from shardkit.writer.pairs import note_on_depths
from shardkit.writer.prepare import Prepared, Preparer, Result, encoders
from shardkit.writer.revise.merge import is_revision, open_revision
from shardkit.writer.siblings import compare_classes
from shardkit.writer.summary import COUNTS, BadSourceError, Summary, refusal
from shardkit.writer.tasks import TaskRunner, open_runner


def write(
    source: Any,
    dest: str | os.PathLike[str],
    *,
    annotations: Any = None,
    format: str | None = None,
    classes: Any = None,
    box_format: str | None = None,
    annotated_on: str | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    multi_label: bool = False,
    field_types: Mapping[str, str] | None = None,
    masks: str | os.PathLike[str] | None = None,
    keypoints: bool | Sequence[str] = False,
    pairs: Mapping[str, str | os.PathLike[str]] | None = None,
    split: Mapping[str, float] | None = None,
    split_by: str | None = None,
    seed: int = 0,
    resize: int | tuple[int, int] | None = None,
    draft: bool = False,
    encoding: str = "keep",
    quality: int | None = None,
    page: int = 0,
    max_pixels: int = MAX_PIXELS,
    shard_size: int | str = "256MB",
    on_error: str = "raise",
    overwrite: bool = False,
    workers: int | None = None,
    executor: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Summary:
    """Shuffle a source's samples into shards in the folder or URL `dest`, and return a summary.

    The same source and options give the same bytes, and a call that was cut short continues when it is
    made again.

    Args:
        source: A folder of images, a pattern of tars, a DataFrame, a torch dataset or an iterable of dicts.
        dest: An empty or new folder, or a URL such as s3://bucket/prefix.
        annotations: The annotation file, folder or DataFrame, if it is not found in the source. Over a
            dataset that shardkit wrote, it changes only what it mentions.
        format: The annotations' format, such as "coco" or "yolo", if it is not detected.
        classes: The class list: names, a text file, or another dataset.
        box_format: "xyxy", "xywh" or "cxcywh", for sources that do not say.
        annotated_on: For photos that EXIF turns, where stated sizes cannot tell: "stored" if boxes and masks
            were drawn before the turn, "upright" if after it. Over a written dataset, "shards" means its own images.
        image_column: The column or key that holds the image.
        label_column: The column or key that holds the class.
        multi_label: Read several classes an image, as the float32 vector "multi_hot".
        field_types: Types by column or key, such as {"extent": "float"}.
        masks: A folder of mask PNGs.
        keypoints: The points' names, or True to read COCO's person file or columns such as nose_x and
            nose_y. Points that a source has always move.
        pairs: Further images of each sample by name, each from a folder, a column or a tar member.
        split: Shares to set aside, such as {"val": 0.1}. The rest is "train".
        split_by: A column whose values name the splits.
        seed: Decides the order of the samples, and `split`.
        resize: The short side, which never enlarges, or an exact (height, width).
        draft: Let `resize` decode JPEGs at a half, a quarter or an eighth: faster, and nearly the same.
        encoding: "keep", "jpeg", "png", or "raw" for decoded pixels.
        quality: The quality of the JPEGs that are encoded, from 1 to 100; 95 unless given.
        page: The page to take from TIFFs; -1 is the last.
        max_pixels: Larger images are refused before they are decoded.
        shard_size: The most bytes in a shard, as a number or as text such as "256MB".
        on_error: "raise", or "skip" to leave bad samples out and list them in the summary.
        overwrite: Replace a dataset that shardkit wrote in `dest`, once the source has been checked.
        workers: The number of threads; one for each core unless given, and 0 for none.
        executor: A `concurrent.futures.Executor` or a Dask client to use in place of threads.
        storage_options: Settings for an object store, such as {"anonymous": True} or {"endpoint": URL}.

    Returns:
        A summary of what was written, with counts, notes and any skipped samples. Print it for a report.

    Raises:
        ShardkitError: An option is wrong, the source has bad samples, or `dest` cannot be written.
    """
    image_options = check_image_options(resize, encoding, quality, page, draft, max_pixels)
    shard_size, seed = parse_bytes("shard_size", shard_size), whole_number("seed", seed)
    one_of("on_error", on_error, ("raise", "skip"))
    if not isinstance(dest, str | os.PathLike) or not os.fspath(dest):
        raise OptionError(f"dest must be a folder or a URL, not {dest!r}.")
    warn_of_unused(storage_options, [source, dest, classes])
    destination = Destination(open_folder(dest, storage_options), overwrite=overwrite)
    with scratch_folder("shardkit-") as spool, open_runner(workers, executor) as runner:
        destination.refuse_if_source(source)
        destination.refuse_if_taken()
        reading = SourceOptions(
            annotations=annotations,
            format=format,
            classes=classes,
            box_format=box_format,
            annotated_on=annotated_on,
            image_column=image_column,
            label_column=label_column,
            multi_label=multi_label,
            field_types=field_types,
            masks=masks,
            keypoints=keypoints,
            pairs=pairs,
            split=split,
            split_by=split_by,
            seed=seed,
            resizes=resize is not None,
            storage_options=storage_options,
        )
        opener = open_revision if is_revision(source, reading) else open_source
        if annotated_on == "shards" and opener is open_source:
            raise OptionError(
                "--annotated-on shards is for --annotations over a dataset that shardkit wrote."
            )
        found = opener(source, reading, spool, destination.folder.describe())
        if encoding == "keep" and quality is None:
            image_options = replace(image_options, encoding=found.encoding)
        destination.refuse_if_inside(found.roots, found.splits)
        if classes is None:
            found.notes += compare_classes(source, destination.folder, found.classes)
        if image_options.holds_jpegs:
            warn_if_missing()
        options = {**asdict(image_options), "seed": seed, "shard_size": shard_size, "software": encoders()}
        disks = [LocalFolder(root.parent if root.is_file() else root) for root in found.roots]
        job = plan_job(found, options | {"annotated_on": annotated_on}, seed, spool)
        summary = _Write(
            found,
            job,
            image_options,
            runner,
            destination,
            shard_size,
            on_error == "skip",
            annotated_on,
            disks,
        ).complete()
    if summary.skipped:
        warn(
            f"Skipped {counted(len(summary.skipped), 'bad sample')}; the summary lists them.", SkippedWarning
        )
    return summary


@dataclass
class _Write:
    """One run of a job: check the source, claim the destination, pack the shards, then commit them."""

    source: Source
    job: WriteJob
    image_options: ImageOptions
    runner: TaskRunner
    destination: Destination
    shard_size: int
    skip: bool
    annotated_on: str | None
    disks: list[LocalFolder]  # the folders that the source lies in

    def complete(self) -> Summary:
        self._check_annotations()
        measure_white(self._some_images(), self.source.description)  # for its refusal of dark colour
        try:
            self.destination.claim(self.job, self.source.roots, self._dry_run)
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
        """Raise one error that lists the source's problems, and any annotations that do not fit their images.

        The images whose sizes show which frame was annotated also decide it for the others.
        """
        problems = list(self.source.problems)
        if not self.job.splits:
            raise refusal(problems, can_skip=False)
        if self.skip:
            self._refuse_failing_disk(problems)
        if any(kind.geometric for kind in self.source.fields.values()):
            results = list(filter(None, self._check_all(Preparer.check_annotations)))
            problems += (result for result in results if isinstance(result, Problem))
            frames = {result for result in results if isinstance(result, str)}
            self.annotated_on = self.annotated_on or (BOTH if len(frames) > 1 else min(frames, default=None))
        if problems and not self.skip:
            raise refusal(problems)

    def _some_images(self) -> Iterator[bytes]:
        samples = self.job.splits[0].samples
        for at in range(0, len(samples), len(samples) // SAMPLE_SIZE + 1):
            with contextlib.suppress(OSError):
                yield read_image(samples[at].image)

    def _white(self, packers: dict[str, Packer]) -> int:
        """One for all the splits, so that a value is as bright in each."""
        return white_for(max(self.source.white, *(packer.tally.brightest for packer in packers.values())))

    def _dry_run(self) -> None:
        """Prepare samples before an old dataset is removed, so that a bad source cannot cost the user both."""
        problems = []
        with contextlib.closing(self._check_all(Preparer.dry_run)) as results:
            for problem in results:
                if problem:
                    problems.append(problem)
                elif self.skip:
                    return
        if problems:
            raise refusal(problems, can_skip=not self.skip)

    def _check_all(self, step: Callable[..., list[Result]]) -> Generator[Result, None, None]:
        for split in self.job.splits:
            yield from self.runner.run(
                functools.partial(step, self._preparer(split)), self.job, split, "checking"
            )

    def _preparer(self, split: Split) -> Preparer:
        return Preparer(self.image_options, split.fields, encoders(), self.annotated_on, self.source.flip)

    def _pack(self, split: Split) -> tuple[Packer, int]:
        """Write a split's shards. Also returns how many an earlier run had finished."""
        still_ours = functools.partial(self.destination.check_still_ours, split.name)
        packer = Packer(self.destination.folder.child(split.name), self.shard_size, still_ours)
        packer.recover()
        recovered = len(packer.shards)
        if packer.tally.skipped and not self.skip:
            raise refusal(packer.tally.skipped)
        work = self.runner.run(
            self._preparer(split).prepare, self.job, split, "writing", packer.tally.consumed
        )
        with contextlib.closing(work) as results:
            packer.pack(self._past_problems(results) if self.skip else _stop_at_problem(results))
        return packer, recovered

    def _past_problems(self, results: Iterator[Prepared | Problem]) -> Iterator[Prepared | Problem]:
        for result in results:
            if isinstance(result, Problem):
                self._refuse_failing_disk([result])
            yield result

    def _refuse_failing_disk(self, problems: list[Problem]) -> None:
        """Skipping is for bad samples. Those on a lost or failing disk may all be sound."""
        for where, cause in problems:
            if tells_of_a_failing_disk(cause):
                raise ShardkitError(
                    f"{where}: {cause.rstrip('.')}. The disk is failing or no longer mounted, so nothing is "
                    "skipped. Check it, and write again."
                )
        for disk in self.disks if problems else ():
            disk.refuse_if_lost()

    def _commit(self, packers: dict[str, Packer]) -> None:
        """Write the manifests last, so that no split looks finished until all are."""
        source = self.source
        manifests = {
            name: packer.make_manifest(
                source.classes, source.fields_of(name), source.legend_of(name), self._white(packers)
            )
            for name, packer in packers.items()
        }
        for path, data in side_files({name: packer.shards for name, packer in packers.items()}).items():
            write_file(self.destination.folder, path, data)
        for name, packer in packers.items():
            write_file(packer.folder, MANIFEST_NAME, manifests[name].to_json())

    def _skipped(self, packers: Iterable[Packer]) -> list[Problem]:
        return [*self.source.problems, *sorted(p for packer in packers for p in packer.tally.skipped)]

    def _untrained_classes(self, packers: dict[str, Packer]) -> Iterator[str]:
        used = {name: set(packer.tally.classes) for name, packer in packers.items()}
        training = [numbers for name, numbers in used.items() if family(name) == "train"]
        for name, numbers in used.items() if training else ():
            if lacking := [self.source.classes[number] for number in sorted(numbers.difference(*training))]:
                yield f"{name} has {counted(len(lacking), 'class')} that train lacks: {some(lacking, 6)}"

    def _summary(self, packers: dict[str, Packer], continued: int) -> Summary:
        events = sum((packer.tally.events for packer in packers.values()), Counter[str]())
        white = f"The 16-bit values stay within {self._white(packers)}, which loads as white"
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
            counts={key: events[key] for key in COUNTS},
            notes=self.source.notes
            + note_on_frames(events[ASSUMED_UPRIGHT])
            + note_on_depths(events)
            + [white] * bool(events["sixteen_bit"])
            + list(self._untrained_classes(packers))
            + [f"The split {name!r} has no samples, so it has no folder." for name in empty],
            skipped=self._skipped(packers.values()),
            continued=continued,
        )


def _stop_at_problem(results: Iterator[Prepared | Problem]) -> Iterator[Prepared]:
    for result in results:
        if isinstance(result, Problem):
            raise refusal([result])
        yield result
