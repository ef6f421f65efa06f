"""Processes that share the work of a compile: Python and LLVM each use one core at a time.

A worker is a plain `python -m` of this module, so it never imports the user's `__main__`.
"""

import contextlib
import gc
import importlib
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Pipe
from typing import Any, TypeVar

from einfuse._expr import memo

Result = TypeVar("Result")
_SWITCH_SECONDS = 2e-4  # how long a feeder waits for the interpreter, while its worker idles


if sys.platform == "win32":
    from multiprocessing.connection import PipeConnection as Connection

    def _inheriting(handle: int) -> dict[str, Any]:
        os.set_handle_inheritable(handle, True)
        startup = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})
        return {"startupinfo": startup, "creationflags": subprocess.CREATE_NO_WINDOW}

else:
    from multiprocessing.connection import Connection

    def _inheriting(handle: int) -> dict[str, Any]:
        return {"pass_fds": [handle]}


class Worker:
    """Answers each pickled function that `connection` is sent with its pickled result. An exception ends it.

    It first imports the `modules`, and then sends an empty message.
    """

    def __init__(self, *modules: str) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), *modules],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
                **_inheriting(theirs.fileno()),
            )

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


class Workers:
    """A thread feeds each. Those only pass bytes: unpickling interns expressions, which threads must not race on."""

    def __init__(self) -> None:
        self._workers: list[Worker] = []
        self._waiting: queue.SimpleQueue[tuple[int, Callable[[], object]] | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[tuple[int, bytes | None]] = queue.SimpleQueue()

    def hire(self, count: int, *modules: str) -> None:
        """Have so many. Hired before there is work for them, they import the `modules` meanwhile."""
        with contextlib.suppress(OSError):  # with fewer, a compile only takes longer
            while len(self._workers) < count:
                self._workers.append(Worker(*modules))
                threading.Thread(target=self._feed, args=[self._workers[-1].connection], daemon=True).start()

    def dismiss(self) -> None:
        for worker in self._workers:
            worker.kill()
            self._waiting.put(None)

    def run(self, jobs: Sequence[Callable[[], Result]], report: Callable[[int], None]) -> list[Result]:
        """This process takes jobs too, and repeats any that a worker fails at, so errors are raised here."""
        results, interval = dict[int, Result](), sys.getswitchinterval()
        for entry in enumerate(jobs):
            self._waiting.put(entry)
        sys.setswitchinterval(_SWITCH_SECONDS)
        try:
            while len(results) < len(jobs):
                number, answer = self._next()
                results[number] = jobs[number]() if answer is None else pickle.loads(answer)
                report(len(results))
        finally:
            sys.setswitchinterval(interval)
        return [results[number] for number in range(len(jobs))]

    def _next(self) -> tuple[int, bytes | None]:
        """A worker's answer, or else a job with none."""
        with contextlib.suppress(queue.Empty):
            if self._answers.empty() and (entry := self._waiting.get_nowait()):
                return entry[0], None
        return self._answers.get()

    def _feed(self, connection: Connection) -> None:
        with contextlib.suppress(EOFError, OSError, RecursionError), connection:
            connection.recv_bytes()  # it is ready
            for number, job in iter(self._waiting.get, None):
                answer = None
                try:
                    connection.send_bytes(pickle.dumps(job))
                    answer = connection.recv_bytes()
                finally:
                    self._answers.put((number, answer))


_in_use: list[Workers] = []


@contextlib.contextmanager
def shared_workers() -> Iterator[Workers]:
    """Those of an enclosing use, if there is one: a model with control flow is several builds."""
    with memo.lock, contextlib.ExitStack() as stack:
        if not _in_use:
            _in_use.append(Workers())
            stack.callback(lambda: _in_use.pop().dismiss())
        yield _in_use[0]


def _serve(connection: Connection, modules: Sequence[str]) -> None:
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    gc.set_threshold(100_000)
    connection.send_bytes(b"")
    with contextlib.suppress(EOFError):
        while True:
            connection.send(connection.recv()())


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), sys.argv[2:])
