"""The same operators in TVM, tuned by MetaSchedule for a given time.

It needs `apache-tvm` and `xgboost`. TVM 0.27 crashes with `apache-tvm-ffi` 0.1.16, and works with 0.1.14.

As installed, it would spend so short a budget on starting processes and on drawing its first population. So it builds
and times in this process, with a small population, and its imports are not counted.
"""

import importlib
import itertools
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import tvm
from tvm import te, topi
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from benchmarks.operators.table import Operator
from einfuse._target.host import host_target

# The whole package parses the intrinsics of GPUs and of Arm for most of a minute.
_INTRINSICS = sys.modules["tvm.s_tir.tensor_intrin"] = ModuleType("tvm.s_tir.tensor_intrin")
_INTRINSICS.__path__ = [str(Path(tvm.s_tir.__file__).with_name("tensor_intrin"))]
importlib.import_module("tvm.s_tir.tensor_intrin.x86")


def _function(operator: Operator) -> Any:
    inputs = [te.placeholder(shape) for shape in operator.shapes]
    x, w, o = inputs[0], inputs[-1], operator
    if o.kind == "norm":
        result = topi.sqrt(topi.sum(x * x, axis=(1, 2)))
    elif o.kind == "capsule":
        padded = topi.nn.pad(x, [0, 1, 1, 0, 0, 0])
        r, s, k, c = over = [te.reduce_axis((0, o.shapes[1][axis])) for axis in (0, 1, 2, 4)]
        result = te.compute(
            x.shape, lambda n, y, z, i, j, f: te.sum(padded[n, y + r, z + s, i, k, c] * w[r, s, k, j, c, f], over)
        )
    elif o.kind == "transposed":
        result = topi.nn.conv2d_transpose_nchw(x, w, (o.stride, o.stride), o.pad, "float32", (0, 0))
    elif len(o.places) == 1:
        result = topi.nn.conv1d_ncw(x, w, o.stride, o.pad, o.dilation)
    elif o.groups == o.shapes[0][1]:
        result = topi.nn.depthwise_conv2d_nchw(x, w, o.stride, o.pad, o.dilation)
    else:
        result = topi.nn.group_conv2d_nchw(x, w, o.stride, o.pad, o.dilation, o.groups)
    return te.create_prim_func([*inputs, result])


def _target(threads: int) -> Any:
    os.environ["TVM_NUM_THREADS"] = str(threads)
    return tvm.target.Target({"kind": "llvm", "mcpu": host_target().tune, "num-cores": threads})


def _home(operator: Operator, folder: Path) -> Path:
    """Constant weights make no difference to it."""
    return folder / "_".join(map(str, ["tvm", *sum(operator.shapes, ()), operator.dilation]))


def _subclass(base: Any, **methods: Callable[..., Any]) -> Any:
    return derived_object(type("Local", (base,), methods))()


def _in_this_process(threads: int) -> dict[str, Any]:
    built: dict[str, Any] = {}

    def build(given: Any) -> Any:
        built[name := str(next(numbers))] = ms.builder.local_builder.default_build(given.mod, given.target, None)
        return ms.builder.BuilderResult(name, None)

    def build_all(_: object, inputs: Any) -> list[Any]:
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(build, inputs))

    def run(given: Any) -> Any:
        arrays = [tvm.runtime.tensor(np.ones(tuple(x.shape), np.float32)) for x in given.args_info]
        timer = built.pop(str(given.artifact_path)).time_evaluator("main", tvm.cpu(), 1, 3, 5)
        return ms.runner.LocalRunnerFuture(list(timer(*arrays).results))

    numbers = itertools.count()
    runner = _subclass(ms.runner.PyRunner, run=lambda _, inputs: list(map(run, inputs)))
    return {"builder": _subclass(ms.builder.PyBuilder, build=build_all), "runner": runner}


def trials(operator: Operator, folder: Path) -> int:
    return len((_home(operator, folder) / "database_tuning_record.json").read_text().splitlines())


def tune(operator: Operator, folder: Path, seconds: float, threads: int) -> None:
    """It finishes the round that it is in when the time is up."""
    if (home := _home(operator, folder)).exists():
        return
    importlib.import_module("xgboost")
    start = time.monotonic()

    def stop_when_late(*_: object) -> None:
        if time.monotonic() > start + seconds:
            raise TimeoutError

    base = ms.measure_callback
    deadline = _subclass(base.PyMeasureCallback, apply=stop_when_late)
    try:
        ms.tune_tir(
            _function(operator),
            _target(threads),
            str(home),
            max_trials_global=1 << 20,
            num_trials_per_iter=8,
            **_in_this_process(threads),
            strategy=ms.search_strategy.EvolutionarySearch(
                population_size=48, init_min_unmeasured=16, genetic_num_iters=2
            ),
            measure_callbacks=[base.AddToDatabase(), base.UpdateCostModel(), deadline],
            num_tuning_cores=threads,
            seed=1,
        )
    except RuntimeError:  # as which the deadline's comes back
        if time.monotonic() < start + seconds:
            raise
    print(f"MetaSchedule: {trials(operator, folder)} trials in {time.monotonic() - start:.0f} s", flush=True)


def best(operator: Operator, folder: Path, threads: int) -> Callable[[], Any]:
    function, target = _function(operator), _target(threads)
    database = ms.database.JSONDatabase(work_dir=str(_home(operator, folder)))
    built = tvm.compile(ms.tir_integration.compile_tir(database, function, target).mod, target).jit()["main"]
    shape = ms.arg_info.ArgInfo.from_prim_func(function)[-1].shape
    arrays = [tvm.runtime.tensor(x) for x in (*operator.arrays, np.empty(tuple(shape), np.float32))]

    def run() -> Any:
        built(*arrays)
        return arrays[-1]

    return run
