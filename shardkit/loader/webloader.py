"""`shardkit.WebLoader`, which serves a dataset as a stream of batches, epoch after epoch."""

import copy
import dataclasses
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import cloudpickle
import torch
from webdataset.utils import PipelineStage

from shardkit.errors import OptionError, warn
from shardkit.loader.advice import advice
from shardkit.loader.config import LoaderConfig, Setup
from shardkit.loader.epoch import EpochPass
from shardkit.loader.lightning import Sampler
from shardkit.loader.ordering import Ordering
from shardkit.loader.prefetch import Prefetcher
from shardkit.loader.report import Report
from shardkit.options import whole_number
from shardkit.shards.dataset import Dataset, to_pickle
from shardkit.shards.locate import Data
from shardkit.shards.subsets import open_data
from shardkit.storage.urls import without_secrets

_CONFIGURED = {field.name for field in dataclasses.fields(LoaderConfig)}
_READ_ONLY = ("dataset", "batch_size", "drop_last", "num_workers", "sampler", "batch_sampler")
# What __init__ makes. A pickle holds the arguments instead, and makes these again on first use.
_MADE = {"_arguments", "_ordering", "_prefetcher"}


class WebLoader(PipelineStage):
    """Batches from shards on disk or in an object store. Each `for` over it is one epoch.

    Args:
        data: A folder, a URL, a brace pattern or glob of tars, an `sk.Dataset`, torch's `Subset` or
            `ConcatDataset` of those, or a list of any of these.
        batch_size: The samples in a batch, on each rank.
        shuffle: Whether each epoch has a new random order.
        sampler, batch_sampler: Indices into `data`, or lists of them, as `DataLoader` takes them.
        seed: Decides the order, and every random draw of the transform. By default it is drawn from `generator`.
        drop_last: Whether to leave out a last batch that is not full.
        weights: A number for each sample of `data`, or "balanced" for every class equally often.
        mix: A share of the epoch for each dataset in a list.
        epoch_size: The samples in an epoch, over all ranks. By default as many as `data` has.
        transform: What you would give `ImageFolder`.
        sample_transform: A function from a sample's dict to a dict. It runs in a worker, after `transform`.
        collate_fn: A function from a list of samples to a batch. It runs in a worker.
        augment: An `Augment`, or any function of a batch of images. It runs on the device.
        batch_transform: A function from the finished batch to anything. It runs last, in this process.
        fields: The names to yield, as a tuple. By default a batch is a dict of all fields.
        device: Where batches arrive. By default the CPU.
        memory_format: `torch.channels_last` or `torch.contiguous_format`, for the images.
        mode: "RGB", "L" for grey, or "I;16" for uint16 grey.
        decode: "cpu", "device", or "auto" to move to the GPU once the loop has waited. The bytes are the same.
        draft: Whether to decode large JPEGs at a smaller scale, which changes pixels slightly.
        num_workers: The processes that decode; by default one a usable core. 0 works in the calling thread.
        pin_memory, persistent_workers, prefetch_factor, worker_init_fn, generator: As `DataLoader` takes them.
        window: The blocks of 4 MiB that a shuffle mixes at a time.
        rank, world_size: This process's share. By default from the process group or the launcher.
        on_error: "raise", or "skip" to leave damaged samples out.
        timeout: The seconds without a batch, start-up included, that make an error.
        storage_options: Credentials and endpoints for object stores.
        cache, cache_size: A local folder that keeps the blocks that were read, and its limit, such as "200GB".
    """

    def __init__(
        self,
        data: Data | Dataset | torch.utils.data.Dataset[Any] | Sequence[Any],
        batch_size: int = 1,
        *,
        shuffle: bool | None = False,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        seed: int | None = None,
        drop_last: bool = False,
        weights: Any = None,
        mix: Sequence[float] | None = None,
        epoch_size: int | None = None,
        transform: Any = None,
        sample_transform: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        augment: Callable[[Any], Any] | None = None,
        batch_transform: Callable[[Any], Any] | None = None,
        fields: Sequence[str] | None = None,
        device: str | torch.device | None = None,
        memory_format: torch.memory_format = torch.channels_last,
        mode: str = "RGB",
        decode: str = "auto",
        draft: bool = False,
        num_workers: int | None = None,
        pin_memory: bool = False,
        persistent_workers: bool = True,
        prefetch_factor: int | None = None,
        worker_init_fn: Callable[[int], object] | None = None,
        generator: torch.Generator | None = None,
        window: int = 128,
        rank: int | None = None,
        world_size: int | None = None,
        on_error: str = "raise",
        timeout: float | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache: str | os.PathLike[str] | None = None,
        cache_size: int | str | None = None,
    ) -> None:
        self._arguments = {
            name: value for name, value in locals().items() if name not in ("self", "__class__")
        }
        workers = None if num_workers is None else whole_number("num_workers", num_workers, 0)
        factor = 2 if prefetch_factor is None else whole_number("prefetch_factor", prefetch_factor, 1, 1024)
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise OptionError(f"timeout must be a number of seconds, not {timeout!r}.")
        chosen = open_data(
            data,
            storage_options=storage_options,
            cache=cache,
            cache_size=cache_size,
            skip=on_error == "skip",
            apart=mix is not None,
        )
        self._ordering = Ordering(chosen, self._arguments)
        given: dict[str, Any] = {name: self._arguments[name] for name in _CONFIGURED & self._arguments.keys()}
        setup = Setup(chosen.catalog, LoaderConfig(**given, dataset=chosen.dataset))
        self._prefetcher = Prefetcher(
            setup, workers, timeout or None, factor, persistent_workers or workers == 0
        )
        self._prefetcher.close_with(self)
        for name, value in self.__dict__.pop("_set_early", {}).items():
            setattr(self, name, value)  # This warns where the loader's own answer differs.

    @property
    def classes(self) -> list[str]:
        """The class names, which `label` and `labels` index."""
        return list(self._ordering.chosen.catalog.classes)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        cursor = self._ordering.cursor
        return (cursor.next_start if cursor.pass_was_abandoned else cursor.current).epoch

    @property
    def dataset(self) -> Any:
        """`data` if it is a dataset, and otherwise an `sk.Dataset` of it. Its samples are not transformed."""
        return vars(self).get("dataset", self._ordering.chosen.dataset)

    @property
    def batch_size(self) -> int | None:
        """The samples in a full batch, on each rank. None with a `batch_sampler`."""
        return self._ordering.batch_size if self._arguments["batch_sampler"] is None else None

    @property
    def drop_last(self) -> bool:
        """Whether a last batch that is not full is left out."""
        return self._ordering.drop_last

    @property
    def num_workers(self) -> int:
        """The processes that decode."""
        return self._prefetcher.workers

    @property
    def sampler(self) -> Any:
        """Yours, or else one that has `set_epoch`, and whose `len` is this rank's samples before `drop_last`."""
        given = self._arguments["sampler"]
        return Sampler(self, self._ordering.own_samples) if given is None else given

    @property
    def batch_sampler(self) -> Any:
        """Yours, or the batches of your `sampler`, if you gave either."""
        if (given := self._arguments["sampler"]) is None:
            return self._arguments["batch_sampler"]
        # Lightning sets the epoch here too, which reaches the loader even if `given` has no set_epoch.
        indices = Sampler(self, lambda: len(given), given)
        return torch.utils.data.BatchSampler(indices, self._ordering.batch_size, self.drop_last)

    def __len__(self) -> int:
        """The batches that this rank makes in a whole epoch."""
        return self._ordering.batches()

    def __iter__(self) -> Iterator[Any]:
        """The batches of one epoch: dicts, tuples in the order of `fields`, or what `collate_fn` returns."""
        return EpochPass(self, self._ordering, self._prefetcher)

    def run(self, *upstream: object) -> Iterator[Any]:
        """One epoch, as the first stage of a webdataset pipeline. It takes no `upstream` stage."""
        if upstream:
            raise OptionError(
                "A WebLoader reads its own shards, so it must be the first stage of a pipeline."
            )
        return iter(self)

    def set_epoch(self, epoch: int, *, skip: int = 0) -> None:
        """Make the next pass this `epoch`, less its first `skip` batches, which are not read.

        Without `skip`, a position in that epoch that was just loaded or skipped to is kept.
        """
        self._ordering.set_epoch(whole_number("epoch", epoch, 0), whole_number("skip", skip, 0))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed out: plain JSON, which any rank can load."""
        return self._ordering.state(self._ordering.cursor.current)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved `state`, with any number of ranks and any batch size."""
        self._ordering.load(state)

    def report(self) -> Report:
        """How long the loop has waited for batches, and for which stage."""
        return self._prefetcher.meter.report(advice(self._prefetcher.setup))

    def close(self) -> None:
        """End the workers and free the memory. Batches stay valid, and another pass starts them again."""
        self._prefetcher.closings += 1
        self._prefetcher.close()

    def __enter__(self) -> "WebLoader":
        """The loader itself. The end of the `with` block closes it."""
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if "_pickled" in vars(self):
            return "WebLoader(unpickled, and not opened yet)"
        ordering = self._ordering
        epoch = f"epoch_size={ordering.selection.size:,}, " if ordering.selection.digest else ""
        order = f"shuffle={ordering.shuffle}, {epoch}"
        if ordering.sampler:
            order = f"{ordering.sampler.name}={type(ordering.sampler.given).__name__}, "
        head = (
            f"WebLoader({ordering.chosen.catalog.name}: {ordering.chosen.length():,} samples, "
            f"batch_size={self.batch_size}, {order}num_workers={self._prefetcher.workers}; {ordering.describe_rank()})"
        )
        return "\n  ".join([head, *self._prefetcher.setup.describe(self._prefetcher.meter.looks())])

    def __setattr__(self, name: str, value: Any) -> None:
        """An option cannot change, but a subclass or a script may keep its own note of one."""
        arguments = vars(self).get("_arguments", {})
        if "_pickled" in vars(self) and not name.startswith("_"):
            arguments = self._arguments
        if name in arguments or (arguments and name in _READ_ONLY):
            now = getattr(self, name) if name in _READ_ONLY else arguments[name]
            if not (
                value is now or (isinstance(value, int | str) and isinstance(now, int | str) and value == now)
            ):
                warn(f"Setting a WebLoader's {name} changes nothing. Make a new loader with that option.")
        if name not in _READ_ONLY or getattr(type(self), name) is not getattr(WebLoader, name):
            super().__setattr__(name, value)
        elif name == "dataset":  # Programs attach their own for libraries to read. The batches do not change.
            self.__dict__[name] = value
        elif not arguments:  # A subclass may read it back before it calls __init__.
            self.__dict__.setdefault("_set_early", {})[name] = value

    if not TYPE_CHECKING:  # A type checker would then accept any name.

        def __getattr__(self, name: str) -> Any:
            if name in (early := vars(self).get("_set_early", {})):
                return early[name]
            # Libraries copy these two, with `dataset` and `batch_sampler`, into a DataLoader.
            if name == "collate_fn":
                return self._arguments[name] or _refuse_rebuilding
            if name == "multiprocessing_context" and self._arguments["collate_fn"]:
                _refuse_rebuilding(None)
            if name not in _MADE or "_pickled" not in vars(self):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            arguments, state = self._pickled
            opened = WebLoader(**pickle.loads(arguments))
            seed = opened._ordering.seed  # One that was drawn must still give way to the ranks' common seed.
            opened.load_state_dict(state)
            opened._ordering.seed = seed
            vars(self).update(vars(opened), _pickled=None, _opened=opened)  # Its end closes the workers.
            del self._pickled
            return getattr(self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """For checkpoints and launchers. It holds no secret, and opens the data only when it is first used."""
        if "_pickled" in vars(self):  # If it came from the process that started this one, it has the secrets.
            given, state = pickle.loads(self._pickled[0]), self._pickled[1]
        else:
            given = self._arguments | {"seed": self._ordering.seed, "generator": None}
            state = self._ordering.state(self._ordering.cursor.next_start)
        safe = {
            "data": to_pickle(given["data"]),
            "storage_options": without_secrets(given["storage_options"]),
        }
        additions = cloudpickle.dumps((type(self), self._additions()))
        return _restore, (cloudpickle.dumps(given | safe), state, additions)

    def __copy__(self) -> "WebLoader":
        return self._copied(lambda value: value)

    def __deepcopy__(self, memo: dict[int, Any]) -> "WebLoader":
        if "_pickled" not in vars(self):  # The data stays shared, also where a sampler holds it.
            memo.setdefault(id(data := self._arguments["data"]), data)
        return self._copied(lambda value: copy.deepcopy(value, memo))

    def _copied(self, copy_of: Callable[[Any], Any]) -> "WebLoader":
        """A loader with its own position and workers. What never changes is shared, credentials included."""
        other: Any = type(self).__new__(type(self))
        vars(other).update(copy_of(self._additions()))
        if "_pickled" in vars(self):
            vars(other)["_pickled"] = vars(self)["_pickled"]
            return other
        vars(other).update({name: vars(self)[name] for name in _MADE})
        other._arguments = self._arguments | {
            name: copy_of(self._arguments[name]) for name in ("sampler", "batch_sampler")
        }
        other._ordering, other._prefetcher = self._ordering.copy(copy_of), self._prefetcher.another()
        other._prefetcher.close_with(other)
        return other

    def _additions(self) -> dict[str, Any]:
        """The attributes that a subclass or a script has set."""
        return {
            name: value for name, value in vars(self).items() if name not in {*_MADE, "_pickled", "_opened"}
        }


def _refuse_rebuilding(samples: object) -> NoReturn:
    raise OptionError(
        "A DataLoader was built from a WebLoader's parts, and would serve samples with no transform. Use the "
        "WebLoader itself. In place of Accelerate's skip_first_batches, call its set_epoch(epoch, skip=n)."
    )


def _restore(arguments: bytes, state: Mapping[str, Any], subclass: bytes = b"") -> WebLoader:
    """Pickles name this function, so it keeps its name and its place."""
    kind, additions = pickle.loads(subclass) if subclass else (WebLoader, {})
    loader: Any = kind.__new__(kind)
    vars(loader).update(additions, _pickled=(arguments, state))
    return loader
