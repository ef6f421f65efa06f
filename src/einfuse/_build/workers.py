"""Processes that share the work of a compile: Python and LLVM each use one core at a time.

A worker is a plain `python -m` of this module, so it never imports the user's `__main__`.
"""

import contextlib
import gc
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Self, TypeVar

Result = TypeVar("Result")


class Worker:
    """Answers each pickled function that `connection` is sent with its pickled result. An exception ends it."""

    def __init__(self) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
            )

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


class Workers:
    """Started before there is work for them, so that they import the compiler meanwhile."""

    def __init__(self, count: int) -> None:
        self._workers: list[Worker] = []
        with contextlib.suppress(OSError):  # with fewer, a compile only takes longer
            self._workers.extend(Worker() for _ in range(count))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.kill()

    def run(self, jobs: Sequence[Callable[[], Result]], report: Callable[[int], None]) -> list[Result]:
        """This process takes jobs too, and repeats any that a worker fails at, so errors are raised here.

        The threads only pass bytes: unpickling interns expressions, which must not happen in two threads at once.
        """
        waiting, answers, results = deque(range(len(jobs))), dict[int, bytes](), dict[int, Result]()
        requests = [pickle.dumps(job) for job in jobs] if self._workers else []

        def feed(connection: Connection) -> None:
            with contextlib.suppress(IndexError, EOFError, OSError), connection:
                connection.recv_bytes()  # it is ready
                while True:
                    connection.send_bytes(requests[number := waiting.popleft()])
                    answers[number] = connection.recv_bytes()

        feeders = [threading.Thread(target=feed, args=[worker.connection], daemon=True) for worker in self._workers]
        for feeder in feeders:
            feeder.start()
        for number in _drained(waiting):
            results[number] = jobs[number]()
            report(len(results) + len(answers))
        for feeder in feeders if len(results) + len(answers) < len(jobs) else ():
            feeder.join()
        results |= {number: pickle.loads(answer) for number, answer in answers.items()}
        return [results[number] if number in results else job() for number, job in enumerate(jobs)]


def _drained(waiting: deque[int]) -> Iterator[int]:
    with contextlib.suppress(IndexError):
        while True:
            yield waiting.popleft()


def _serve(connection: Connection) -> None:
    import einfuse._build.kernels  # noqa: F401

    gc.freeze()
    gc.set_threshold(100_000)
    connection.send_bytes(b"")
    with contextlib.suppress(EOFError):
        while True:
            connection.send(connection.recv()())


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
