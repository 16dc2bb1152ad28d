"""The operating system's limits on a process: what they are, and what to say when one is reached."""

import contextlib
import errno
import sys
from collections.abc import Iterator

from shardkit.errors import ShardkitError

_LESS_MEMORY = "or lower window, batch_size or num_workers"
_PROCESSES = "the limit on processes and threads is reached. Raise `ulimit -u` or the container's pids limit"
_REACHED = {
    errno.EMFILE: "the limit on open files is reached. Raise `ulimit -n`, or lower num_workers",
    errno.ENFILE: "the machine's limit on open files is reached. Lower num_workers",
    errno.EAGAIN: f"{_PROCESSES}, or lower num_workers",
    errno.ENOMEM: f"there is no memory or address space left. Raise `ulimit -v`, {_LESS_MEMORY}",
    errno.EFBIG: f"the limit on a file's size covers shared memory too. Raise `ulimit -f`, {_LESS_MEMORY}",
}


def largest_mapping() -> int | None:
    """The lesser of the limits on a file's size and on address space, if either is set."""
    if sys.platform == "win32":
        return None
    import resource

    limits = (resource.getrlimit(limit)[0] for limit in (resource.RLIMIT_FSIZE, resource.RLIMIT_AS))
    return min((limit for limit in limits if limit != resource.RLIM_INFINITY), default=None)


@contextlib.contextmanager
def explained(doing: str) -> Iterator[None]:
    """Turn the system's refusal into an error that names the limit."""
    try:
        yield
    except OSError as error:
        raise ShardkitError(f"Cannot {doing}: {_REACHED.get(error.errno or 0, error)}.") from None
    except RuntimeError as error:
        if "start new thread" not in str(error):
            raise
        raise ShardkitError(f"Cannot {doing}: {_PROCESSES}. A low `ulimit -v` does this too.") from None
