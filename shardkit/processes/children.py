"""Starts child processes, by a fork or as fresh interpreters, and ends them.

Neither kind imports the user's script again, so it needs no `__main__` guard, and a daemon process may start them. Each
is in a process group of its own, and so leaves Ctrl-C to its parent.
"""

import array
import contextlib
import ctypes
import errno
import functools
import gc
import io
import json
import multiprocessing
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing import connection, reduction
from typing import Any, TypeVar

import numpy as np

from shardkit.errors import ShardkitError

T = TypeVar("T")

_BOOT = (
    "import json, sys; sys.path[:], *rest = json.loads(sys.argv.pop()); "
    "from shardkit.processes.children import boot; boot(*rest)"
)
# Otherwise glibc returns each image's buffers to the system, and the next image faults them in again.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MALLOC = {_M_MMAP_THRESHOLD: 32 << 20, _M_TRIM_THRESHOLD: 128 << 20}
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_PR_SET_PDEATHSIG = 1
_END_SECONDS = 5  # A process that is stuck in the kernel outlasts even a kill.
_FORK_WAIT_SECONDS = 30
_WARM_UP_SECONDS = (1, 1, 2, 4, 8)

# Popen waits until its child's end of a pipe is closed. A fork in another thread, such as a DataLoader's, would
# inherit that end and keep it open, so forks wait while a child starts.
_starting = threading.RLock()
_ours: weakref.WeakSet[Any] = weakref.WeakSet()
_forking = threading.local()  # Its `spared` are the descriptors that this thread's child is to keep.


class ForksHangError(ShardkitError):
    pass


def after_fork(action: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=action)


def closed_in_forks(file: T) -> T:
    """Any forked child closes its copy of this, which would keep memory alive or hide a process's end."""
    _ours.add(file)
    return file


def _close_ours() -> None:
    for file in list(_ours):
        with contextlib.suppress(OSError, ValueError):  # It is closed already.
            if file.fileno() not in getattr(_forking, "spared", ()):
                file.close()
    _forking.spared = ()


if sys.platform != "win32":
    os.register_at_fork(
        before=functools.partial(_starting.acquire, timeout=_FORK_WAIT_SECONDS),
        after_in_parent=_starting.release,
        after_in_child=_starting._at_fork_reinit,  # type: ignore[attr-defined]
    )
    after_fork(_close_ours)


class _Forked:
    """As much of `Popen` as `Child` needs."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def poll(self) -> int | None:
        if self.returncode is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
                self.returncode = os.waitstatus_to_exitcode(status) if pid else None
            except ChildProcessError:  # Other code has waited for it.
                self.returncode = 1
        return self.returncode

    def kill(self) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


class Child:
    def __init__(self, process: subprocess.Popen[bytes] | _Forked, connection: Any) -> None:
        self._process, self.pid, self.connection = process, process.pid, connection

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def send(self, *message: Any) -> None:
        with contextlib.suppress(OSError):  # It has died, which the next read shows.
            self.connection.send_bytes(pickle.dumps(message))

    def has_message(self, seconds: float) -> bool:
        """As `connection.poll`, which builds a selector each time, for a tenth of what a batch costs the loop."""
        if sys.platform != "linux":
            return bool(self.connection.poll(seconds))
        poller = select.poll()
        poller.register(self.connection.fileno(), select.POLLIN)
        return bool(poller.poll(1000 * seconds))

    def pass_on(self, other: Any) -> None:
        """Give it a copy of a connection, for `receive_connection`."""
        with contextlib.suppress(ConnectionError):  # It has died, which the next read shows.
            if sys.platform == "win32":
                reduction.send_handle(self.connection, other.fileno(), self.pid)
                return
            # send_handle needs a spare descriptor, and on macOS takes the child's next message for its answer.
            with _as_socket(self.connection) as channel:
                rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [other.fileno()])
                channel.sendmsg([b"\0"], [rights])

    def end(self, grace: float = 0) -> str:
        """Returns how it ended. Its connection closes a moment before its status is there, hence the `grace`."""
        self._wait(grace)
        end_all([self])
        if (code := self._process.returncode or 0) < 0:
            return f"was killed by {signal.strsignal(-code)!r} (signal {-code})"
        return f"exited with {code}"

    def _wait(self, seconds: float) -> None:
        deadline, pause = time.monotonic() + seconds, 0.0005
        while not self.has_ended() and time.monotonic() < deadline:
            time.sleep(pause := min(2 * pause, 0.02))


def end_all(children: Sequence[Child]) -> None:
    with interrupts_deferred():
        for child in children:
            child._process.kill()
        for child in children:
            child.connection.close()
            child._wait(_END_SECONDS)


def receive_connection(parent: Any) -> Any:
    if sys.platform == "win32":
        return type(parent)(reduction.recv_handle(parent))
    with _as_socket(parent) as channel:
        mark, descriptors, *_ = socket.recv_fds(channel, 1, 1)
    if not descriptors:
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE)) if mark else EOFError()
    return type(parent)(descriptors[0])


@contextlib.contextmanager
def _as_socket(end: Any) -> Iterator[socket.socket]:
    with interrupts_deferred():  # A socket that is not detached would close the descriptor.
        channel = socket.socket(fileno=end.fileno())
        try:
            channel.setblocking(True)  # The script may have set a default timeout.
            yield channel
        finally:
            channel.detach()


@contextlib.contextmanager
def descriptors_kept_free(count: int) -> Iterator[None]:
    """What is opened inside this leaves room for as many more."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            for _ in range(count):
                stack.enter_context(closed_in_forks(io.FileIO(os.devnull)))
        yield


def portable(error: Exception, who: str) -> Exception:
    """The error, if it can be raised again in another process."""
    with contextlib.suppress(Exception):
        copy: Exception = pickle.loads(pickle.dumps(error))
        return copy
    return ShardkitError(f"{who} failed: {error!r}.")


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[None]:
    """A Ctrl-C between a child's start and its being noted would leave that child behind."""
    if threading.current_thread() is not threading.main_thread() or not callable(
        signal.getsignal(signal.SIGINT)
    ):
        yield
        return
    caught: list[Any] = []
    handler: Any = signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])


def fresh(
    target: Callable[..., None],
    files: Sequence[int],
    *,
    environment: Mapping[str, str],
    dies_with_parent: bool,
) -> Child:
    """Runs `target(connection, *files)` in a new interpreter."""
    with _no_forks(), _connected() as (ours, theirs):
        handles = [theirs.fileno(), *files]
        options: dict[str, Any] = {"pass_fds": handles, "process_group": 0}
        if sys.platform == "win32":
            import msvcrt

            handles[1:] = map(msvcrt.get_osfhandle, handles[1:])
            for handle in handles:
                os.set_handle_inheritable(handle, True)
            inherited = subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles})
            options = {"startupinfo": inherited, "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
        parent = _lasting_parent() if dies_with_parent else None
        arguments = json.dumps(
            [list(map(str, sys.path)), target.__module__, target.__name__, handles, parent]
        )
        command = [sys.executable, "-u", "-c", _BOOT, arguments]
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, env={**environment, **_ONE_THREAD}, **options
        )
        return Child(process, ours)


def boot(module: str, name: str, handles: list[int], parent: int | None) -> None:
    _settle_in(parent)
    if sys.platform == "win32":
        import msvcrt

        ours, files = (
            connection.PipeConnection(handles[0]),
            [msvcrt.open_osfhandle(h, os.O_RDWR) for h in handles[1:]],
        )
    else:
        for descriptor in handles:
            os.set_inheritable(descriptor, False)
        ours, files = connection.Connection(handles[0]), handles[1:]
    getattr(__import__(module, fromlist=[name]), name)(ours, *files)


def forked(
    target: Callable[..., None],
    files: Sequence[int],
    *,
    environment: Mapping[str, str],
    warm_up: Callable[[], None] | None,
) -> Child | None:
    """Runs `target(connection, *files)` in a copy of this process. None if `multiprocessing` would not fork.

    A lock that another thread held at the fork stays locked in the child for ever. So `warm_up` takes the locks that
    the child will need, and one that hangs before it is through is replaced. If all do, that is a `ForksHangError`.
    """
    if (
        multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    ) != "fork":
        return None
    for seconds in _WARM_UP_SECONDS:
        with _connected() as (ours, theirs):
            parent = _lasting_parent()
            if not (pid := _fork([theirs.fileno(), *files])):
                try:
                    _start_as_fork(parent, environment)
                    if warm_up is not None:
                        with contextlib.suppress(Exception):  # The real work will raise it, and report it.
                            warm_up()
                    theirs.send_bytes(b"")
                    target(theirs, *files)
                except SystemExit as error:
                    os._exit(error.code if isinstance(error.code, int) else 1)
                except ConnectionError:  # The parent has gone.
                    os._exit(1)
                except BaseException:
                    sys.excepthook(*sys.exc_info())
                    os._exit(1)
                finally:
                    os._exit(0)
        child = Child(_Forked(pid), ours)
        with contextlib.ExitStack() as stack, contextlib.suppress(EOFError, OSError):
            stack.callback(child.end)
            if ours.poll(seconds) and ours.recv_bytes() == b"":
                stack.pop_all()
                return child
    raise ForksHangError("Forked processes hang or die as they start, as when another thread holds a lock.")


@contextlib.contextmanager
def _no_forks() -> Iterator[None]:
    """Never fork inside this. A fork takes other locks first, which a fork in another thread may hold."""
    with contextlib.ExitStack() as stack:
        if _starting.acquire(timeout=_FORK_WAIT_SECONDS):
            stack.callback(_starting.release)
        yield


@contextlib.contextmanager
def _connected() -> Iterator[tuple[Any, Any]]:
    """Our end of a new connection, and the child's, which is closed here afterwards."""
    with _no_forks():
        ours, theirs = map(closed_in_forks, connection.Pipe())
    with theirs:
        try:
            yield ours, theirs
        except BaseException:
            ours.close()
            raise


def _fork(spared: Sequence[int]) -> int:
    """At a moment when no other thread is drawing from NumPy's global generator, and likely none from torch's."""
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # Otherwise the child would write its copy of the buffer too.
    numpy_lock = np.random.get_bit_generator().lock  # type: ignore[attr-defined]
    # Python warns of a fork beside threads.
    with numpy_lock, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if torch := sys.modules.get("torch"):
            torch.default_generator.get_state()  # It waits for the generator's lock while it holds the GIL.
        try:
            _forking.spared = spared
            return os.fork()
        finally:
            _forking.spared = ()


def _start_as_fork(parent: int | None, environment: Mapping[str, str]) -> None:
    gc.freeze()  # The collector would write to every inherited page, and run the parent's finalisers.
    os.setpgid(0, 0)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    sys.stdin = open(os.devnull)  # noqa: SIM115
    for stream in sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__:
        buffer: Any = getattr(stream, "buffer", None)
        if type(buffer) is io.BufferedWriter and not buffer.closed:
            io.BufferedWriter.__init__(buffer, buffer.raw)  # A thread that was printing holds its old lock.
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update({**environment, **_ONE_THREAD})
    if torch := sys.modules.get("torch"):
        # Its pool of threads is gone, and the first large operation would wait for it.
        torch.set_num_threads(1)
    _settle_in(parent)


def _lasting_parent() -> int | None:
    """Linux can kill a child when the thread that started it ends, which is right only for the main thread."""
    return os.getpid() if threading.current_thread() is threading.main_thread() else None


def _settle_in(parent: int | None) -> None:
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    for option, value in _MALLOC.items() if hasattr(libc, "mallopt") else ():
        libc.mallopt(option, value)
    if parent is not None:
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(0)
