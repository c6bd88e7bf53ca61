"""Where a sweep's work runs: in processes here, or on a Dask cluster."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from npucc.errors import Error
from npucc.tools.studies.sweep import work
from npucc.version import VERSION

MAX_JOBS = 1024
_CONNECT_SECONDS = 15
_AGAIN = "Run the same command again to go on from the rows that were saved."


class Pool(NamedTuple):
    executor: Executor
    width: Callable[[], int]  # how many tasks it can work on now


class _Here(Executor):
    def submit(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Future:
        future: Future = Future()
        future.set_result(function(*arguments, **named))
        return future


class _Processes(ProcessPoolExecutor):
    def submit(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Future:
        """Submit a task with Ctrl-C blocked.

        Workers start here. They inherit the mask, so Ctrl-C cannot hit one as it imports.
        """
        earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            return super().submit(function, *arguments, **named)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def pool_of(jobs: int | None, scheduler: str | None) -> AbstractContextManager[Pool]:
    if jobs and scheduler is not None:
        raise Error("--jobs counts local processes, and --scheduler uses none. Leave one out.")
    if jobs is not None and (type(jobs) is not int or not 1 <= jobs <= MAX_JOBS):
        raise Error(f"--jobs must be a whole number from 1 to {MAX_JOBS:,}, not {jobs!r}.")
    return _local_pool(jobs) if scheduler is None else _dask_pool(scheduler)


@contextmanager
def _local_pool(jobs: int | None) -> Iterator[Pool]:
    """Start a pool of processes, by default one for each processor.

    A pool of one is this process.
    """
    affinity = getattr(os, "sched_getaffinity", None)
    count = jobs or (len(affinity(0)) if affinity else os.cpu_count() or 1)
    if count == 1:
        yield Pool(_Here(), lambda: 0)
        return
    # Forking would copy torch's threads.
    executor = _Processes(count, multiprocessing.get_context("spawn"), _serve_parent)
    others = set(multiprocessing.active_children())
    try:
        yield Pool(executor, lambda: count)
    except BaseException as error:
        for worker in set(multiprocessing.active_children()) - others:
            worker.terminate()
        if isinstance(error, BrokenExecutor):
            raise Error(
                "A worker died, perhaps of too little memory; try fewer --jobs. A script that asks "
                f'for several must do so under `if __name__ == "__main__":`. {_AGAIN}'
            ) from None
        raise
    finally:
        executor.shutdown(cancel_futures=True)


def _serve_parent() -> None:
    """Leave Ctrl-C to the parent, and end with it even if it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def follow() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=follow, daemon=True).start()


@contextmanager
def _dask_pool(address: str) -> Iterator[Pool]:
    """Connect to a Dask cluster.

    The scheduler gives the tasks of a worker that stops to the others.
    """
    try:
        import distributed
    except ImportError:
        raise Error("--scheduler needs Dask. Install it: pip install distributed") from None
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise Error(
            f"Cannot reach a Dask scheduler at {address}: {error}. Give the address that "
            "`dask scheduler` prints, such as tcp://127.0.0.1:8786."
        ) from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_CONNECT_SECONDS)
        except TimeoutError:
            raise Error(f"{address} has no worker. Start one: dask worker {address}.") from None
        try:
            versions = set(client.run(work.version).values())
        except ImportError:
            versions = {None}
        if versions != {VERSION}:
            raise Error(f"Not every worker of {address} has npucc {VERSION}. Install it there.")
        try:
            yield Pool(client.get_executor(pure=False), lambda: sum(client.nthreads().values()))
        except (distributed.KilledWorker, OSError, CancelledError) as error:
            raise Error(f"The cluster at {address} failed: {error!r}. {_AGAIN}") from None
