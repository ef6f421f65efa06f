"""Lower precisions against OpenVINO's default, which is bfloat16 with AMX, and narrow products against PyTorch.

No error ends a race here. Each is printed, as a share of the largest output of ONNX Runtime or of float64.
"""

import functools
from collections.abc import Sequence
from pathlib import Path

import ml_dtypes
import numpy as np

import einfuse
from benchmarks import race
from benchmarks.engines import Array, Job, openvino, ort
from benchmarks.report import Column, Report, Row, milliseconds, ratio, scientific
from einfuse._base.precision import error_between

_SIDE = 1024
# The type of both operands, that of the sum, and whether the right operand is a constant.
_PRODUCTS = {
    "bfloat16": (ml_dtypes.bfloat16, "float32", False),
    "bfloat16, constant": (ml_dtypes.bfloat16, "float32", True),
    "int8": (np.int8, "int32", False),
    "int8, constant": (np.int8, "int32", True),
}


def models(report: Report, paths: Sequence[Path], threads: int, turns: int) -> None:
    columns = [
        Column("model", "name"),
        *(Column(f"{name}, ms", f"{name}_seconds", milliseconds) for name in ("highest", "high", "medium", "openvino")),
        Column("high vs highest", "high_speedup", ratio, is_summarised=True),
        Column("medium vs openvino", "medium_speedup", ratio, is_summarised=True),
        *(Column(f"{name}'s error", f"{name}_error", "{:.1e}".format) for name in ("high", "medium", "openvino")),
    ]
    report.table("precision", columns, (_model_row(Job.saved(path, threads), turns) for path in paths))


def products(report: Report, threads: int, turns: int) -> None:
    columns = [
        Column(f"{_SIDE} cubed", "name"),
        *(Column(f"{name}, ms", f"{name}_seconds", milliseconds) for name in ("einfuse", "torch")),
        Column("vs torch", "speedup", ratio, is_summarised=True),
        Column("error", "einfuse_error", scientific),
    ]
    report.table("narrow products", columns, (_product_row(name, threads, turns) for name in _PRODUCTS))


def _figures(name: str, results: dict[str, race.Result]) -> Row:
    keys = ("seconds", "error")
    return {"name": name} | {f"{x}_{key}": getattr(result, key) for x, result in results.items() for key in keys}


def _model_row(job: Job, turns: int) -> Row:
    contestants = {name: functools.partial(_model, name, job) for name in ("highest", "high", "medium", "openvino")}
    results = race.race(job.path.stem, contestants, turns)
    return _figures(job.path.stem, results) | {
        "high_speedup": results["high"].speedup_over(results["highest"]),
        "medium_speedup": results["medium"].speedup_over(results["openvino"]),
    }


def _model(name: str, job: Job) -> tuple[race.Turn, float]:
    if name == "openvino":
        run = openvino(job, in_float32=False)
        return race.turn_of(run), error_between(run(), ort(job)())
    module = einfuse.compile(job.path, job.shapes, threads=job.threads, precision=name)
    return race.turn_of(lambda: module.run(job.feeds)), error_between(list(module.run(job.feeds).values()), ort(job)())


def _product_row(name: str, threads: int, turns: int) -> Row:
    contestants = {"einfuse": _einfuse_product, "torch": _torch_product}
    results = race.race(name, {key: functools.partial(x, name, threads) for key, x in contestants.items()}, turns)
    return _figures(name, results) | {"speedup": results["einfuse"].speedup_over(results["torch"])}


def _operands(name: str) -> Array:
    return np.random.default_rng(0).integers(-128, 128, (2, _SIDE, _SIDE)).astype(_PRODUCTS[name][0])


def _einfuse_product(name: str, threads: int) -> tuple[race.Turn, float]:
    (a, b), (_, total, is_constant) = _operands(name), _PRODUCTS[name]
    left, right = (einfuse.ops.input(key, a.shape, a.dtype.name) for key in "ab")
    text = f"y[I, J] +=! a[I, K].cast(`{total}`) * b[K, J].cast(`{total}`)"
    y = einfuse.ops.einstein(text, a=left, b=b if is_constant else right)
    run = functools.partial(einfuse.compile({"y": y}, threads=threads).run, {"a": a, "b": b})
    return race.turn_of(run), error_between([run()["y"]], [a.astype(float) @ b.astype(float)])


def _torch_product(name: str, threads: int) -> tuple[race.Turn, float]:
    import torch

    torch.set_num_threads(threads)
    operands = _operands(name)
    is_int8 = operands.dtype == np.int8
    a, b = torch.from_numpy(operands.astype(np.float32)).to(torch.int8 if is_int8 else torch.bfloat16)
    run = functools.partial(torch._int_mm if is_int8 else torch.mm, a, b)
    return race.turn_of(run), error_between([run().double().numpy()], [(a.double() @ b.double()).numpy()])
