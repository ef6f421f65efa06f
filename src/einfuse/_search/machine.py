"""This machine as a place for trials: builds run side by side in worker processes, and timings one at a time."""

import contextlib
import functools
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any, Protocol, TypeVar

from einfuse._build.kernels import Steps
from einfuse._build.workers import Worker
from einfuse._expr.memo import compiling
from einfuse._search import trials
from einfuse._search.task import Outcome, Status, Task
from einfuse._target.host import usable_cores

Result = TypeVar("Result")
Job = Callable[[], Any]

_MOST_WORKERS = 16
_TICK = 0.1
_PREPARE_SECONDS = 120
_BUILD_SECONDS = 8
_RUN_SECONDS = 2  # and as long as so many runs of the default schedule take:
_RUNS_ALLOWED = 60


class Machines(Protocol):
    """Where trials run. `width` is how many builds go on at once."""

    @property
    def width(self) -> int: ...

    def try_all(self, task: Task, schedules: Sequence[Steps], careful: bool = False) -> list[Outcome]: ...

    def alone(self, job: Callable[[], Result]) -> Result:
        """Run a job while nothing else is built or timed."""
        ...


@dataclass(frozen=True)
class Failure:
    """A job raised an exception, or `ended` its worker by a crash or by taking too long."""

    detail: str
    ended: Status | None = None


def _guarded(job: Job) -> object:
    try:
        with compiling():
            return job()
    except Exception as error:
        return Failure(f"{type(error).__name__}: {error}")


class LocalMachine:
    """A worker that hangs or crashes is replaced, and only the job that it was on fails."""

    def __init__(self) -> None:
        self.width = min(usable_cores(), _MOST_WORKERS)
        self._workers: list[Worker] = []
        self._hire()

    def close(self) -> None:
        for worker in self._workers.copy():
            self._dismiss(worker)

    def alone(self, job: Callable[[], Result]) -> Result:
        return job()

    def map(self, jobs: Sequence[Callable[[], Result]]) -> list[Result]:
        """Any job that fails in a worker is repeated here, so its error is raised as it is."""
        answers = {at: answer for at, _, answer in self._share(dict(enumerate(jobs)), self._hire(), _PREPARE_SECONDS)}
        return [
            job() if isinstance(answers.get(at, Failure("")), Failure) else answers[at] for at, job in enumerate(jobs)
        ]

    def try_all(self, task: Task, schedules: Sequence[Steps], careful: bool = False) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}

        def failed(failure: Failure, error: Status, timeout: Status) -> Outcome:
            return Outcome(
                timeout if failure.ended is Status.RUN_TIMEOUT else failure.ended or error, detail=failure.detail
            )

        # What a worker has built is lost with it, and is built again in the next pass.
        while waiting := [number for number in range(len(schedules)) if number not in outcomes]:
            workers = self._hire()[: len(waiting)]
            preparing = dict.fromkeys(range(len(workers)), functools.partial(trials.prepare, task))
            usual = [answer for _, _, answer in self._share(preparing, workers, _PREPARE_SECONDS)]
            if failure := next((answer for answer in usual if isinstance(answer, Failure)), None):
                outcome = Outcome(Status.NO_BASELINE, detail=failure.detail)
                return [outcomes.get(number, outcome) for number in range(len(schedules))]
            builds = {number: functools.partial(trials.build, number, schedules[number]) for number in waiting}
            limit = _RUN_SECONDS + _RUNS_ALLOWED * min(usual) + _BUILD_SECONDS * careful
            for number, worker, answer in list(self._share(builds, workers, _BUILD_SECONDS + 100 * min(usual))):
                if isinstance(answer, Failure):
                    outcomes[number] = failed(answer, Status.BUILD_ERROR, Status.BUILD_TIMEOUT)
                elif worker in self._workers:
                    ((_, _, answer),) = self._share(
                        {0: functools.partial(trials.measure, number, careful)}, [worker], limit
                    )
                    is_failure = isinstance(answer, Failure)
                    outcomes[number] = failed(answer, Status.RUN_ERROR, Status.RUN_TIMEOUT) if is_failure else answer
        return [outcomes[number] for number in range(len(schedules))]

    def _hire(self) -> list[Worker]:
        while len(self._workers) < self.width:
            self._workers.append(Worker("einfuse._search.trials"))
        return self._workers.copy()

    def _dismiss(self, worker: Worker) -> None:
        worker.kill()
        worker.connection.close()
        self._workers.remove(worker)

    def _share(
        self, jobs: dict[int, Any], workers: Sequence[Worker], seconds: float
    ) -> Iterator[tuple[int, Worker, Any]]:
        """Each job's number, worker and answer. Jobs are left undone once every worker has ended.

        Time is counted in waits, so that a process that was suspended does not blame its workers on waking.
        """
        waiting, idle, busy = deque(jobs), list(workers), dict[Worker, tuple[int, float]]()
        try:
            while busy or (waiting and idle):
                while waiting and idle:
                    worker, number = idle.pop(), waiting.popleft()
                    busy[worker] = number, seconds
                    with contextlib.suppress(OSError):
                        worker.connection.send_bytes(pickle.dumps(functools.partial(_guarded, jobs[number])))
                ready = wait([worker.connection for worker in busy], _TICK)
                for worker, (number, left) in list(busy.items()):
                    busy[worker] = number, left - _TICK * (not ready)
                    if worker.connection in ready or left <= 0:
                        answer = self._answer(worker, worker.connection in ready, seconds)
                        if answer is not _STARTED:
                            del busy[worker]
                            idle += [worker] * (worker in self._workers)
                            yield number, worker, answer
        finally:
            for worker in busy:
                if worker in self._workers:
                    self._dismiss(worker)

    def _answer(self, worker: Worker, is_ready: bool, seconds: float) -> object:
        try:
            message = worker.connection.recv_bytes() if is_ready else None
        except (EOFError, OSError):
            self._dismiss(worker)
            return Failure("the worker process died", Status.CRASH)
        if message is None:
            self._dismiss(worker)
            return Failure(f"no answer in {seconds:.1f} s", Status.RUN_TIMEOUT)
        return pickle.loads(message) if message else _STARTED


_STARTED = object()
