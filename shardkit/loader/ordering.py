"""A loader's order: what each epoch holds, for which rank and with which seed, and how far it has come."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any

from torch.utils.data import get_worker_info

from shardkit.draws import hashes
from shardkit.errors import OptionError, ShardkitError, warn
from shardkit.loader.order.batching import Batching, batch_count, deal, fills_every_batch, samples_left
from shardkit.loader.order.places import Due, InEpochs
from shardkit.loader.order.ranks import find_rank, job_rank, may_be_alone
from shardkit.loader.order.seeds import Seed
from shardkit.loader.order.state import Cursor, Drawn, Identity, Position, from_state, saved_seed, to_state
from shardkit.loader.samplers import SampledEpoch, UserSampler
from shardkit.loader.weights import select
from shardkit.options import whole_number
from shardkit.shards.subsets import Chosen

# What decides the order beside each of these, with the value that says that it was left out.
_BESIDE_SAMPLER = {"shuffle": False, "weights": None, "mix": None, "epoch_size": None}
_BESIDE_BATCH_SAMPLER = {**_BESIDE_SAMPLER, "sampler": None, "batch_size": 1, "drop_last": False}


class PlannedEpoch:
    """One pass in the loader's own order."""

    def __init__(self, start: InEpochs) -> None:
        self._start, self.seed, self.rank, self.batching = start, start.seed, start.rank, start.batching
        samples, batching = start.selection.size, start.batching
        if not batch_count(samples, batching):
            raise ShardkitError(
                f"{samples:,} samples do not fill one batch of {batching.batch_size} on each of {batching.ranks} "
                "rank(s), so drop_last=True leaves nothing. Lower batch_size, or pass drop_last=False."
            )
        # Ranks that train must take the same number of steps, so there a batch with no samples still counts.
        self.keeps_empty = batching.ranks > 1 and fills_every_batch(samples, batching)
        if batching.ranks > 1 and not self.keeps_empty:
            warn(
                f"{samples:,} samples give {batching.ranks} ranks unequal batch counts: sync only after the loop."
            )
        elif not fills_every_batch(samples_left(samples, start.position.under(batching)[0]), batching):
            warn(
                f"The rest of this epoch does not divide over {batching.ranks} ranks: some end on an empty batch."
            )

    def due(self, position: Position) -> Due | None:
        if not (left := position.batches_left(self._start.selection.size, self.batching)):
            return None
        following = position.after_batch(self.batching, last=left == 1)
        place = InEpochs(*self._start[:3], position, self.rank, self.batching)
        then = InEpochs(*self._start[:3], following, self.rank, self.batching)
        return Due(place, then, following, position.epoch, self.rank)


class Ordering:
    def __init__(self, chosen: Chosen, options: Mapping[str, Any]) -> None:
        """`options` are `WebLoader`'s arguments."""
        self.batch_size = whole_number("batch_size", options["batch_size"], 1)
        self.shuffle, self.drop_last = bool(options["shuffle"]), bool(options["drop_last"])
        self._window = whole_number("window", options["window"], 1)
        rank, world_size = options["rank"], options["world_size"]
        self._rank = None if rank is None else whole_number("rank", rank, 0)
        self._world_size = None if world_size is None else whole_number("world_size", world_size, 1)
        self.sampler = self._user_sampler({**options, "shuffle": self.shuffle, "drop_last": self.drop_last})
        self._choices = options["weights"], options["mix"], options["epoch_size"], self.shuffle
        self.chosen, self.selection = chosen, select(chosen, *self._choices)
        self.seed, self.cursor = Seed.of(options["seed"], options["generator"]), Cursor()
        if self.sampler:  # Scripts that build a loader for each epoch tell the sampler first.
            self.cursor.set_epoch(self.sampler.epoch or 0)
        self._epoch_size = options["epoch_size"] and self.selection.size
        if rank is not None and world_size is not None:
            self._share(self.selection.size)

    def copy(self, copy_of: Callable[[Any], Any]) -> "Ordering":
        other = copy.copy(self)
        other.cursor, other.sampler = self.cursor.copy(), copy.copy(copy_of(self.sampler))
        return other

    def batches(self) -> int:
        """Of this rank, in a whole epoch."""
        if self.sampler:
            return len(self.sampler.batches)
        return min(batch_count(self._size(), self._share(self._size())[1]), self.own_samples())

    def own_samples(self) -> int:
        return len(deal(self._size(), *find_rank(self._rank, self._world_size)[:2]))

    def describe_rank(self) -> str:
        try:
            return "rank {} of {}, from {}".format(*find_rank(self._rank, self._world_size))
        except OptionError:  # A process group may yet be made.
            return "rank not known yet"

    def begin(self, ahead: int) -> tuple[Position, PlannedEpoch | SampledEpoch]:
        """Start a pass. `ahead` is how many batches the loader can work on."""
        self._follow_indices(may_resume=False)
        if self.sampler and (epoch := self.sampler.new_epoch()) is not None:
            self.cursor.set_epoch(epoch)
        rank, batching = self._share(self.selection.size)
        start, (seed, common_seed) = self.cursor.next_start, self._seeds(batching.ranks)
        if self.sampler:
            return start, SampledEpoch(self.sampler, self.chosen, seed, start, (rank, batching), ahead)
        if may_be_alone(found := find_rank(self._rank, self._world_size)):
            warn(
                f"srun's variables make this rank 0 of {found.ranks}, with no process group, so it serves only its "
                "share of the data. If it runs alone, pass world_size=1; if not, pass rank and world_size."
            )
        if start.progress:  # What is left of the epoch depends on the order that was saved.
            seed = common_seed = self._identity().seed
        return start, PlannedEpoch(InEpochs(seed, common_seed, self.selection, start, rank, batching))

    def set_epoch(self, epoch: int, skip: int) -> None:
        here, cursor = self.cursor.current, self.cursor
        if len(here.progress) > 1 and epoch > here.epoch and cursor.was_advanced and not self.sampler:
            warn(
                f"Epoch {here.epoch} was resumed with another batch size or number of ranks, and left with "
                f"{samples_left(self.selection.size, here.progress):,} samples unserved. Lightning does "
                "that, since it counts on from its saved batch number: change them at the end of an epoch."
            )
        if skip and self.seed.is_private(self._world_size) and (self.selection.shuffles or self.sampler):
            raise OptionError(
                "skip= goes on with an earlier run's order, and this loader has drawn a seed of its own. Give it "
                "the seed= of that run, which is 0 if release 0.2.0 ran it with none, or use load_state_dict."
            )
        if self.sampler:
            self.sampler.set_epoch(epoch)
        if not skip:
            return cursor.set_epoch(epoch)
        self._follow_indices(may_resume=True)
        batching = self._share(self.selection.size)[1]
        whole_number("skip", skip, 0, None if self.sampler else batch_count(self._size(), batching) - 1)
        cursor.move(Position(epoch, ((batching, skip),)))

    def state(self, position: Position) -> dict[str, Any]:
        """Between epochs it describes the next pass, so it counts what the script has changed for that."""
        coming = copy.copy(self)
        if not position.progress:
            with contextlib.suppress(OptionError):  # A Subset may have been emptied after its last epoch.
                coming._follow_indices(may_resume=True)
            if self.sampler and self.sampler.epoch == position.epoch:  # Some count their own epochs.
                position = position._replace(drawn=Drawn(0, position.epoch, None))
        return to_state(position, coming._identity())

    def load(self, state: Mapping[str, Any]) -> None:
        self._follow_indices(may_resume=True)
        seed = self.seed.adopting(saved_seed(state))
        identity = self._identity()._replace(seed=seed.in_use(self._world_size))
        self.cursor.move(position := from_state(state, identity, self.selection.size))
        self.seed = seed
        if self.sampler and position.drawn and position.drawn.epoch is not None:
            self.sampler.set_epoch(position.drawn.epoch)

    def _user_sampler(self, options: Mapping[str, Any]) -> UserSampler | None:
        for name, others in ("batch_sampler", _BESIDE_BATCH_SAMPLER), ("sampler", _BESIDE_SAMPLER):
            if options[name] is not None:
                for other, unset in others.items():
                    if options[other] is not None and (unset is None or options[other] != unset):
                        raise OptionError(f"{name} decides that itself, so leave {other}= out.")
                return UserSampler(
                    options["sampler"], options["batch_sampler"], self.batch_size, self.drop_last
                )
        return None

    def _size(self) -> int:
        """Of the next epoch, over all ranks."""
        return self._epoch_size or self.chosen.length()

    def _identity(self) -> Identity:
        selection, seed = self.selection, self.seed.in_use(self._world_size)
        fingerprint = self.chosen.catalog.fingerprint
        return Identity(
            fingerprint, seed, self.shuffle, selection.digest, selection.order, bool(self.sampler)
        )

    def _follow_indices(self, *, may_resume: bool) -> None:
        if (chosen := self.chosen.current()) is self.chosen:
            return
        selection = select(chosen, *self._choices)
        changed = (selection.digest, selection.order) != (self.selection.digest, self.selection.order)
        if changed and not may_resume and self.cursor.next_start.progress:
            raise ShardkitError(
                "The Subset's indices changed after a place in this epoch was loaded. Set them before "
                "load_state_dict, or call set_epoch with the next epoch, to start that afresh."
            )
        self.chosen, self.selection = chosen, selection

    def _share(self, samples: int) -> tuple[int, Batching]:
        rank, ranks, _ = find_rank(self._rank, self._world_size)
        batching = Batching(ranks, self.batch_size, self._window * self.selection.shuffles, self.drop_last)
        if self.sampler:
            if ranks > 1 and self.sampler.rank is None:
                raise OptionError(
                    f"This {self.sampler.name} has no rank, so each of {ranks} ranks might serve the same samples. "
                    "Use a DistributedSampler, or none. If it does give this rank's share, or every rank is to "
                    "run all of it, as for a validation, pass world_size=1."
                )
            job = job_rank()  # Under world_size=1 the processes must still draw differently.
            return next(
                x for x in (self._rank, self.sampler.rank, job and job.rank, 0) if x is not None
            ), batching
        if self.selection.shuffles and not fills_every_batch(samples, batching):
            raise OptionError(
                f"{samples:,} samples cannot give each of {ranks} ranks the same number of batches of "
                f"{self.batch_size}, so training would hang. Pass drop_last=True, a larger batch or fewer ranks."
            )
        return rank, batching

    def _seeds(self, ranks: int) -> tuple[int, int]:
        """This rank's, and the one that all ranks have. A `DataLoader`'s worker gets a fresh copy of us each epoch."""
        seed, worker = self.seed.in_use(self._world_size), get_worker_info()
        if worker is None:
            return seed, seed
        if worker.num_workers > 1:
            warn(
                f"This WebLoader runs in each of a DataLoader's {worker.num_workers} workers, so every sample comes "
                f"{worker.num_workers} times unless each copy has a rank of its own. It has its own workers: loop "
                "over it, or over its pipeline, with no DataLoader or webdataset.WebLoader around it."
            )
        own = int(hashes(seed, 0, "worker", [worker.seed - worker.id])[0])
        return own, own if ranks in (1, worker.num_workers) and not (ranks > 1 and job_rank()) else seed
