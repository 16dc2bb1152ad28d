"""Runs work on a user's executor or Dask cluster, and gives the results in order."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from typing import Any, TypeVar

from shardkit.cores import usable_cores
from shardkit.errors import OptionError, ShardkitError

Item = TypeVar("Item")
Result = TypeVar("Result")

_CONNECT_SECONDS = 10


class _OnDask(Executor):
    """Gives Dask's own futures. Its `get_executor` fails when a worker dies holding a finished result."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Left pure, Dask would answer from the memory of an earlier call, whatever the files hold now.
        return self._client.submit(function, *args, pure=False, **kwargs)


def as_executor(executor: Any) -> Executor:
    """An executor as it is, or one that runs on a Dask client's cluster. It stays the caller's to close."""
    if isinstance(executor, Executor):
        return executor
    if _is_dask(executor):
        return _OnDask(executor)
    raise OptionError(
        f"executor must be a concurrent.futures.Executor or a Dask client, not {type(executor).__name__}."
    )


def parallelism(executor: Any) -> int:
    """How many tasks an executor or Dask client runs at once, as far as it tells."""
    if _is_dask(executor):
        return sum(executor.nthreads().values()) or usable_cores()
    return getattr(executor, "_max_workers", None) or usable_cores()


@contextlib.contextmanager
def dask_client(address: str) -> Iterator[Any]:
    try:
        from distributed import Client
    except ImportError:
        raise ShardkitError("--dask needs Dask. Install it with: pip install 'shardkit[dask]'") from None
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ShardkitError(
            f"Cannot reach a Dask scheduler at {address}: {str(error).rstrip('.')}. "
            "Give the address that the scheduler printed, such as tcp://HOST:8786."
        ) from None
    try:
        yield client
    finally:
        client.close()


def ordered_map(
    executor: Executor | None, function: Callable[[Item], Result], items: Iterable[Item], *, ahead: int
) -> Generator[Result, None, None]:
    """`map`, with at most `ahead` results pending. With no executor it runs in this thread.

    Closing the generator cancels what has not begun.
    """
    if executor is None:
        yield from map(function, items)
        return
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            # Dask would search bare arguments for tasks and keys, which is slow and can misread a tuple.
            pending.append(executor.submit(functools.partial(function, item)))
            if len(pending) >= ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except Exception as error:
        if isinstance(error, BrokenExecutor | CancelledError) or _from_dask(type(error)):
            raise ShardkitError(
                f"The executor lost a task ({type(error).__name__}: {str(error).rstrip('.')}). "
                "Check that its workers are up and have enough memory, then run this again."
            ) from error
        raise
    finally:
        for future in pending:
            future.cancel()


def _is_dask(executor: Any) -> bool:
    return hasattr(executor, "get_executor") and hasattr(executor, "nthreads")


def _from_dask(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "distributed"
