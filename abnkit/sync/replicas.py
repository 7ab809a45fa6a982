"""Runs replicas on threads, and lets them wait for each other in a sync layer."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from abnkit.sync.errors import ExchangeError

Part = TypeVar("Part")
Result = TypeVar("Result")


class _Abandoned(BaseException):
    """Stops a replica after another has failed. A model's `except Exception` does not catch it."""


class _SharedState:
    """Holds the state that the threads of one forward pass share."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.changed = threading.Condition()
        self.parts: dict[int, Any] = {}
        self.results: dict[int, Any] = {}
        self.returned: list[int] = []
        self.failure: BaseException | None = None

    def wait_for(self, ready: Callable[[], bool]) -> None:
        """Waits until `ready()`, or until a replica fails or returns. The caller holds the lock."""
        self.changed.wait_for(lambda: ready() or self.failure is not None or bool(self.returned))
        if self.failure is not None:
            raise _Abandoned
        if not ready():
            raise ExchangeError(
                f"waited for replica {self.returned[0]}, which returned without calling it. Every "
                "replica must run the same sync layers in the same order"
            )

    def fail(self, error: BaseException) -> None:
        with self.changed:
            if self.failure is None:
                self.failure = error
            self.changed.notify_all()


class Replica(NamedTuple):
    shared: _SharedState
    number: int

    def combine(self, part: Part, join: Callable[[list[Part]], Sequence[Result]]) -> Result:
        """Waits for every replica's part, and returns this one's share of `join(parts)`."""
        shared = self.shared
        with shared.changed:
            shared.parts[self.number] = part
            shared.changed.notify_all()
            # Replica 0 always does the work, so that results repeat: autograd orders nodes by a
            # counter of the thread that made them, and that order decides backward's rounding.
            if self.number == 0:
                shared.wait_for(lambda: len(shared.parts) == shared.size)
                parts = [shared.parts.pop(number) for number in range(shared.size)]
                shared.results = dict(enumerate(join(parts)))
                shared.changed.notify_all()
            shared.wait_for(lambda: self.number in shared.results)
            result: Result = shared.results.pop(self.number)
        return result

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Stops all replicas on an error, since the model might catch it and leave them waiting."""
        try:
            yield
        except BaseException as error:
            self.shared.fail(error)
            raise


_thread = threading.local()


def current_replica() -> Replica | None:
    return getattr(_thread, "replica", None)


def run_replicas(tasks: Sequence[Callable[[], Result]]) -> list[Result]:
    """Runs each task on a thread. Once all have ended, raises the first exception, if any."""
    shared = _SharedState(len(tasks))
    results: dict[int, Result] = {}
    ended = threading.Semaphore(0)

    def work(number: int) -> None:
        _thread.replica = Replica(shared, number)
        try:
            results[number] = tasks[number]()
        except BaseException as error:
            error.add_note(f"Raised in replica {number} of abnkit.DataParallel.")
            shared.fail(error)
        with shared.changed:
            shared.returned.append(number)
            shared.changed.notify_all()
        ended.release()

    threads = [
        threading.Thread(target=work, args=(number,), name=f"abnkit replica {number}")
        for number in range(shared.size)
    ]
    try:
        for thread in threads:
            thread.start()
        # join() would not do: once interrupted, it can take a running thread for a finished one.
        for _ in threads:
            ended.acquire()
    except BaseException as error:  # Ctrl-C, or a thread could not start
        shared.fail(error)
    for thread in threads:
        if thread.is_alive():
            thread.join()
    if shared.failure is not None:
        try:
            raise shared.failure
        finally:
            shared.failure = None  # its traceback holds every replica's activations
    return [results[number] for number in range(shared.size)]
