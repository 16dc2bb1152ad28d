"""Manages the destination folder: claims it for a job, resumes a job in it, or clears an old dataset.

A `split_dir` is a split's folder, relative to the destination. The destination itself is "".
"""

import contextlib
import json
import os
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from posixpath import basename, dirname, join
from typing import Any

from shardkit.errors import DamageError, MissingFileError, ShardkitError
from shardkit.shards.format.index import index_name
from shardkit.shards.format.manifest import MANIFEST_NAME, parse_manifest
from shardkit.shards.format.names import (
    FIXED_NAMES,
    HUGGING_FACE_NAME,
    JOB_NAME,
    TIMM_NAME,
    is_output,
    is_partial,
)
from shardkit.shards.format.side_files import splits_written
from shardkit.storage import cancel
from shardkit.storage.folder import Folder, write_file
from shardkit.storage.local import LocalFolder
from shardkit.writer.job import WriteJob

ABANDON_SECONDS = 10.0  # A job that is told to stop is soon killed, so it cannot wait out a store's outage.


class Destination:
    """Every folder that a job writes to holds its job file until the manifests are written."""

    def __init__(self, folder: Folder, *, overwrite: bool) -> None:
        self.folder = folder
        self._overwrite = overwrite
        self._run = uuid.uuid4().hex
        self._split_dirs: list[str] = []
        self._existed = not isinstance(folder, LocalFolder) or folder.path.exists()

    def refuse_if_source(self, source: Any) -> None:
        """Refuse the source's own folder before anything advises --overwrite."""
        if isinstance(source, str | os.PathLike):
            ours, theirs = self.folder.describe().rstrip("/"), os.path.expanduser(source).rstrip("/")
            is_local = isinstance(self.folder, LocalFolder)
            if os.path.realpath(ours) == os.path.realpath(theirs) if is_local else ours == theirs:
                raise ShardkitError(
                    f"The destination {ours} is the source, which a write never changes. Write to another "
                    "folder, and then put that in its place."
                )

    def refuse_if_taken(self) -> None:
        """Refuse a folder that holds other files. This runs before the source is read, which is slow."""
        if isinstance(self.folder, LocalFolder) and self.folder.path.is_file():
            raise ShardkitError(f"{self.folder.describe()} is a file. Give a folder to write the shards in.")
        if self._record("") is None and not self._overwrite:
            for entry in self.folder.entries(recursive=True):
                if is_output(entry.name) or not any(part.startswith(".") for part in entry.name.split("/")):
                    raise ShardkitError(
                        f"{self.folder.describe()} already holds files, such as {entry.name}. Choose an "
                        "empty folder, or pass --overwrite to replace what shardkit wrote there."
                    )

    def refuse_if_inside(self, roots: Iterable[Path], splits: Iterable[str]) -> None:
        if not isinstance(self.folder, LocalFolder):
            return
        for split_dir in {"", *splits}:
            path = (self.folder.path / split_dir).resolve()
            for root in roots:
                # Tars are sources too, and those in the destination could be taken for an old dataset.
                holder = root.resolve().parent if is_output(root.name) else root.resolve()
                if path == holder or path.is_relative_to(root.resolve()):
                    raise ShardkitError(
                        f"The destination {self.folder.describe(split_dir)} lies inside the source {root}. "
                        "Choose a folder outside it."
                    )

    def claim(self, job: WriteJob, roots: Iterable[Path], dry_run: Callable[[], None]) -> None:
        """Put this run's job file in every folder of the job: afresh, to resume it, or over an old dataset.

        `dry_run` is called before any shard is removed, and raises if the source cannot be written.
        """
        self._split_dirs = list(dict.fromkeys(["", *(split.name for split in job.splits)]))
        record = {"options": job.options, "source": job.source, "folders": self._split_dirs, "run": self._run}
        record = json.loads(json.dumps(record))
        begun = self._record("")
        if begun == {} and all(basename(name) == JOB_NAME for name in self._names()):
            begun = record  # A kill or a full disk cut the claim itself short.
        if begun is not None and all(begun.get(key) == record[key] for key in ("options", "source")):
            self._refuse_other_jobs(record)
        elif self._overwrite:
            self._clear(begun, roots, dry_run)
        elif begun is not None:
            raise self._other_job("", begun, record)
        else:
            self.refuse_if_taken()
            for split_dir in self._split_dirs:
                if not self.folder.child(split_dir).claim(JOB_NAME, json.dumps(record).encode()):
                    raise self._other_job(split_dir, self._record(split_dir) or {}, record)
            return
        for split_dir in self._split_dirs:
            self._put(split_dir, record)
        for name in self._names():
            if is_partial(name) and dirname(name) in self._split_dirs:
                self.folder.remove(name)

    def check_still_ours(self, split_dir: str) -> None:
        if not self._is_ours(split_dir):
            raise ShardkitError(
                f"Another write has taken over {self.folder.describe(split_dir)}, so this one stops. "
                "Run one write at a time for each destination."
            )

    def release(self) -> None:
        """Remove the receipts, then the job files. The last goes first, so that a killed run can resume."""
        for name in sorted(self._names(), reverse=True):
            if name.endswith(".receipt") and is_output(name) and dirname(name) in self._split_dirs:
                self.folder.remove(name)
        for split_dir in reversed(self._split_dirs):
            self.folder.remove(join(split_dir, JOB_NAME))

    def abandon(self) -> bool:
        """After a failure: with no shard finished, leave no trace. Returns whether there is work to keep."""
        with cancel.after(ABANDON_SECONDS):
            ours = [split_dir for split_dir in self._split_dirs if self._is_ours(split_dir)]
            if not ours:
                return False
            here = [name for name in self._names() if dirname(name) in ours]
            for name in filter(is_partial, here):  # A signal can fall where no `finally` covers one.
                self.folder.remove(name)
            names = [name for name in here if is_output(name)]
            if any(name.endswith(".tar") for name in names):
                return True
            self._remove(names)
        if not self._existed:
            self._prune("")
        return False

    def _is_ours(self, split_dir: str) -> bool:
        return (self._record(split_dir) or {}).get("run") == self._run

    def _refuse_other_jobs(self, record: dict[str, Any]) -> None:
        for split_dir in self._split_dirs[1:]:
            found = self._record(split_dir)
            if found and found.get("source") != record["source"] and not self._overwrite:
                raise self._other_job(split_dir, found, record)

    def _clear(
        self, begun: dict[str, Any] | None, roots: Iterable[Path], dry_run: Callable[[], None]
    ) -> None:
        names = self._names()
        old = self._written(names, begun or {})
        for name in sorted(names - old):
            if is_output(name) and dirname(name) in self._split_dirs:
                raise ShardkitError(
                    f"{self.folder.describe(name)} is not part of a dataset that shardkit wrote, and a write "
                    "could replace it. Move it, or choose another destination."
                )
        self.refuse_if_inside(roots, {dirname(name) for name in old})
        if any(name.endswith(".tar") for name in old):
            dry_run()
        # Once the manifests are gone, only this list tells a later run which files are shardkit's.
        self._put("", {"leftovers": sorted(old), "run": self._run})
        self._remove(old - {JOB_NAME})

    def _written(self, names: set[str], begun: dict[str, Any]) -> set[str]:
        """The files of the old dataset, finished or not, leaving out datasets in other subfolders."""
        outputs = {name for name in names if is_output(name) or is_partial(name)}
        old = outputs & set(map(str, begun.get("leftovers", ())))
        split_dirs = {*self._split_dirs, *map(str, begun.get("folders", ()))}
        if TIMM_NAME in names and (splits := splits_written(self.folder.read(TIMM_NAME))) is not None:
            split_dirs.update(splits)
            old |= names & {TIMM_NAME, HUGGING_FACE_NAME}
        for split_dir in split_dirs:
            here = {name for name in outputs if dirname(name) == split_dir}
            if split_dir in begun.get("folders", ()) or (split_dir and join(split_dir, JOB_NAME) in here):
                old |= here
            elif join(split_dir, MANIFEST_NAME) in here:
                listed = self._listed(split_dir, here)
                old |= here & {
                    join(split_dir, name) for name in (*FIXED_NAMES, *listed, *map(index_name, listed))
                }
            old |= {name for name in here if is_partial(name) or basename(name) == JOB_NAME}
        return old

    def _listed(self, split_dir: str, here: set[str]) -> list[str]:
        name = join(split_dir, MANIFEST_NAME)
        try:
            return [s.url for s in parse_manifest(self.folder.read(name), self.folder.describe(name)).shards]
        except DamageError:  # A damaged dataset must be replaceable, so take the tars that have indexes.
            return [basename(name) for name in here if name.endswith(".tar") and index_name(name) in here]

    def _remove(self, names: Iterable[str]) -> None:
        """Manifests first, so that nothing looks whole, and job files last."""
        ordered = sorted(
            names, key=lambda n: (basename(n) != MANIFEST_NAME, basename(n) == JOB_NAME, -len(n))
        )
        for name in ordered:
            self.folder.remove(name)
        for split_dir in sorted({dirname(name) for name in ordered} - {""}, reverse=True):
            self._prune(split_dir)

    def _prune(self, split_dir: str) -> None:
        if isinstance(self.folder, LocalFolder):
            with contextlib.suppress(OSError):
                os.rmdir(self.folder.path / split_dir)

    def _names(self) -> set[str]:
        return {entry.name for entry in self.folder.entries(recursive=True)}

    def _record(self, split_dir: str) -> dict[str, Any] | None:
        """A folder's job file: None if there is none, and {} if it is damaged."""
        try:
            record = json.loads(self.folder.read(join(split_dir, JOB_NAME)))
        except MissingFileError:
            return None
        except ValueError:
            return {}
        return record if isinstance(record, dict) else {}

    def _put(self, split_dir: str, record: dict[str, Any]) -> None:
        write_file(self.folder, join(split_dir, JOB_NAME), json.dumps(record).encode())

    def _other_job(self, split_dir: str, begun: dict[str, Any], record: dict[str, Any]) -> ShardkitError:
        before = begun.get("options", record["options"])
        changes = [
            f"{name} was {before.get(name)!r} and is now {value!r}"
            for name, value in record["options"].items()
            if before.get(name) != value
        ]
        if not changes and begun.get("source", record["source"]) != record["source"]:
            changes = ["the source, its classes or its splits have changed since"]
        return ShardkitError(
            f"A different write has begun in {self.folder.describe(split_dir)} and has not finished"
            f"{': ' if changes else ''}{'; '.join(changes)}. Run that one again to finish it, choose another "
            "destination, or pass --overwrite to start afresh."
        )
