"""Runs trials on the nodes of a Ray cluster. Each node that suits the target works as a `LocalMachine` of its own."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from einfuse._backends.registry import backend_for
from einfuse._base.errors import InputError
from einfuse._build import cache
from einfuse._build.kernels import Steps
from einfuse._search.machine import LocalMachine, Result
from einfuse._search.task import Outcome, Task
from einfuse._target.gpu import AnyTarget

_SECONDS_TO_JOIN = 90


class _Node:
    """An actor that holds all of its node's CPUs and takes one call at a time, so nothing disturbs a timing."""

    def join(self, target: AnyTarget, threads: int, version: str) -> str | int:
        """How many builds it runs at once, or why it cannot serve."""
        if version != cache.entry_for().name:
            return "its einfuse, llvmlite or Python is of another version"
        if reason := backend_for(target).mismatch(threads):
            return reason
        self.machine = LocalMachine()
        return self.machine.width

    def try_all(self, task: Task, schedules: Sequence[Steps], careful: bool) -> list[Outcome]:
        return self.machine.try_all(task, schedules, careful)

    def alone(self, job: Callable[[], Result]) -> Result:
        return job()


class Cluster:
    """The work of a node that is lost goes to the others. `notes` says which nodes were left out, and why."""

    def __init__(self, address: str, target: AnyTarget, threads: int) -> None:
        if not address or address == "local":
            raise InputError("the cluster must be running already; give its address, or auto")
        self._is_guest = ray.is_initialized()
        try:
            ray.init(address, ignore_reinit_error=True, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise InputError(f"cannot join the Ray cluster at {address}: {error}") from None
        self.notes: list[str] = []
        self._widths: dict[Any, int] = {}
        self._names: dict[Any, str] = {}
        for node in (node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")):
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            actor = ray.remote(_Node).options(num_cpus=node["Resources"]["CPU"], scheduling_strategy=there).remote()
            self._names[actor] = f"Node {node['NodeID'][:8]} at {node['NodeManagerAddress']}"
        joining = {actor: actor.join.remote(target, threads, cache.entry_for().name) for actor in self._names}
        ray.wait(list(joining.values()), num_returns=len(joining), timeout=_SECONDS_TO_JOIN)
        for actor, future in joining.items():
            try:
                answer = ray.get(future, timeout=0)
            except RayError as error:
                answer = (
                    "its CPUs are in use" if isinstance(error, TimeoutError) else str(error).strip().splitlines()[-1]
                )
            if isinstance(answer, int):
                self._widths[actor] = answer
            else:
                self._lose(actor, f"was left out: {answer}")
        if not self._widths:
            self.close()
            raise InputError("\n".join([f"no node of the cluster at {address} suits the target", *self.notes]))

    @property
    def width(self) -> int:
        return sum(self._widths.values())

    def close(self) -> None:
        for actor in self._widths:
            with contextlib.suppress(RayError):
                ray.kill(actor)
        if not self._is_guest:
            ray.shutdown()

    def try_all(self, task: Task, schedules: Sequence[Steps], careful: bool = False) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}
        while waiting := [number for number in range(len(schedules)) if number not in outcomes]:
            slots = [actor for turn in range(self.width) for actor in self._actors() if turn < self._widths[actor]]
            shares = {x: [n for at, n in enumerate(waiting) if slots[at % len(slots)] is x] for x in self._actors()}
            futures = {
                x: x.try_all.remote(task, [schedules[n] for n in own], careful) for x, own in shares.items() if own
            }
            for actor, future in futures.items():
                for answer in self._answer(actor, future):
                    outcomes |= zip(shares[actor], answer, strict=True)
        return [outcomes[number] for number in range(len(schedules))]

    def alone(self, job: Callable[[], Result]) -> Result:
        while True:
            actor = self._actors()[0]
            answers: list[Result] = self._answer(actor, actor.alone.remote(job))
            if answers:
                return answers[0]

    def _actors(self) -> list[Any]:
        if not self._widths:
            raise InputError("every node of the cluster is lost; the trials so far are recorded, and a rerun resumes")
        return list(self._widths)

    def _answer(self, actor: Any, future: Any) -> list[Any]:
        """The answer, or nothing if the node is lost."""
        try:
            return [ray.get(future)]
        except RayTaskError as error:
            raise error.cause from None
        except RayError:
            self._lose(actor, "was lost, and the others took over its trials")
            return []

    def _lose(self, actor: Any, reason: str) -> None:
        self.notes.append(f"{self._names[actor]} {reason}.")
        self._widths.pop(actor, None)
        ray.kill(actor)
