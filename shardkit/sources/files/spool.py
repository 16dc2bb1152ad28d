"""The temporary file in which images and arrays wait, where a source holds them and is read only once."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from shardkit.errors import ShardkitError
from shardkit.sources.sample import FileRange, Sample, read_image


@dataclass(frozen=True, slots=True)
class Spooled:
    """Stands in a record for an array, or for bytes."""

    at: FileRange
    dtype: str = ""  # empty for bytes
    shape: tuple[int, ...] = ()

    def load(self) -> Any:
        data = read_image(self.at)
        return np.frombuffer(data, self.dtype).reshape(self.shape) if self.dtype else data

    def __len__(self) -> int:
        return self.shape[0] if self.dtype else self.at.length

    def __iter__(self) -> Iterator[Any]:
        return iter(self.load().tolist())


class Spool:
    def __init__(self, folder: Path) -> None:
        descriptor, self._path = tempfile.mkstemp(".spool", dir=folder)
        self._file, self._size = open(descriptor, "wb"), 0  # noqa: SIM115

    def store(self, data: bytes) -> FileRange:
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise ShardkitError(
                f"Cannot set the source aside for shuffling: {error.strerror}. Point TMPDIR at a disk "
                "with room for it, or give the images as paths."
            ) from None
        self._size += len(data)
        return FileRange(self._path, self._size - len(data), len(data))

    def hold(self, value: Any) -> Any:
        """What a record keeps of a value."""
        if isinstance(value, np.ndarray):
            return Spooled(self.store(value.tobytes()), value.dtype.str, value.shape)
        return Spooled(self.store(value)) if isinstance(value, bytes) else value

    def close(self) -> None:
        with suppress(OSError):  # `store` has reported it.
            self._file.close()


class LoadedSamples(Sequence[Sample]):
    """Samples whose spooled values are read on demand, so that memory does not grow with their size."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return LoadedSamples(self._samples[index])
        sample = self._samples[index]
        loaded = {name: value.load() for name, value in sample.values.items() if isinstance(value, Spooled)}
        members: Any = sample.members and {
            x: cast(Spooled, body).load() for x, body in sample.members.items()
        }
        return replace(sample, values=sample.values | loaded, members=members)
