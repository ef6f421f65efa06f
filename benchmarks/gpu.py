"""`python -m benchmarks.gpu`: the CUDA tests, and then a race against PyTorch in float32, without TF32.

Tensors stay on the device. Engines share one process and take turns, and each turn is timed between synchronisations.
`torch.compile` uses CUDA graphs. Rows that would start after the time is up are left out.
"""

import functools
import itertools
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import onnx
import torch
import typer

import einfuse
from benchmarks import graphs, scratch
from benchmarks.engines import Feeds, Job, checked_error
from benchmarks.fusion_cases import CASES
from benchmarks.onnx_in_torch import traced
from benchmarks.race import Result
from benchmarks.report import ERROR_COLUMN, Column, Report, Row, milliseconds, ratio

Case = tuple[str, onnx.ModelProto, Feeds]
_TURN_SECONDS, _TURNS = 0.02, 7
_ATTENTION = "s = MatMul(q, k) p = Softmax<axis=-1>(s) y = MatMul(p, v)"
_KERNELS: dict[str, tuple[str, dict[str, tuple[int, ...]]]] = {
    "matmul 4096": ("y = MatMul(x, w)", {"x": (4096, 4096), "w": (4096, 4096)}),
    "matmul 1024": ("y = MatMul(x, w)", {"x": (1024, 1024), "w": (1024, 1024)}),
    "convolution": ("y = Conv<pads=[1,1,1,1]>(x, w)", {"x": (16, 128, 28, 28), "w": (128, 128, 3, 3)}),
    "attention": (_ATTENTION, {"q": (8, 12, 256, 64), "k": (8, 12, 64, 256), "v": (8, 12, 256, 64)}),
}


def main(
    models: Annotated[
        list[Path] | None, typer.Argument(exists=True, help="NAME.onnx, with NAME.npz beside it.")
    ] = None,
    minutes: Annotated[float, typer.Option(min=0, help="After which no case is started.")] = 8,
    only: Annotated[list[str] | None, typer.Option(help="The name of a case; may repeat.")] = None,
    opencl: Annotated[bool, typer.Option(help="Try the race out on a CPU, through OpenCL, with no tests.")] = False,
    json: Annotated[Path | None, typer.Option(help="Save the figures here.")] = None,
) -> None:
    deadline = time.monotonic() + 60 * minutes
    if not opencl and not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device on this machine.")
    has_passed = opencl or _run_tests()
    with Report(1, json) as report:
        report.data["device"] = "the CPU" if opencl else torch.cuda.get_device_name()
        print(f"On {report.data['device']}.")
        _race(report, models or [], only, "opencl" if opencl else "cuda", deadline)
    if not has_passed:
        sys.exit("Some tests failed.")


def _run_tests() -> bool:
    """Those that only compile are left to CI."""
    tests = Path(__file__).parents[1] / "tests/backends/gpu/test_cuda.py"
    return not subprocess.run([sys.executable, "-m", "pytest", "-q", "-n4", "-k", "not spill", tests]).returncode


def _race(report: Report, paths: Sequence[Path], only: list[str] | None, target: str, deadline: float) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    models = ((path.stem, onnx.load(path), Job.saved(path, 1).feeds) for path in paths)
    fusion = ((name, case.model, case.feeds(case.bench)) for name, case in CASES.items())
    cases = itertools.chain(_kernels(), itertools.islice(models, 1), fusion, models)
    columns = [
        Column("case", "name"),
        *(Column(f"{engine}, ms", engine, milliseconds) for engine in ("einfuse", "eager", "torch.compile")),
        *(Column(f"vs {engine}", f"vs {engine}", ratio, is_summarised=True) for engine in ("eager", "torch.compile")),
        ERROR_COLUMN,
    ]
    in_time = itertools.takewhile(lambda _: time.monotonic() < deadline, (x for x in cases if not only or x[0] in only))
    done = report.table("gpu", columns, (_row(*case, target) for case in in_time))
    if left := (len(only) if only else len(_KERNELS) + len(CASES) + len(paths)) - len(done):
        print(f"The time was up before the last {left} cases.")


def _kernels() -> Iterator[Case]:
    for name, (body, shapes) in _KERNELS.items():
        arrays = {key: graphs.normal(*shape, seed=at) / 4 for at, (key, shape) in enumerate(shapes.items())}
        weights = {"w": arrays.pop("w")} if "w" in arrays else {}
        inputs, rank = (
            ", ".join(f"float{list(x.shape)} {key}" for key, x in arrays.items()),
            len(shapes["w" if weights else "q"]),
        )
        with scratch.folder() as folder:
            text = f"({inputs}) => (float[{','.join('?' * rank)}] y) {{ {body} }}"
            yield name, onnx.load(graphs.save(folder / "kernel.onnx", text, weights)), arrays


@torch.no_grad()  # type: ignore[untyped-decorator]
def _row(name: str, model: onnx.ModelProto, feeds: Feeds, target: str) -> Row:
    device = "cpu" if target == "opencl" else "cuda"
    tensors = {key: torch.tensor(feed, device=device) for key, feed in feeds.items()}
    for tensor in tensors.values():
        torch._dynamo.mark_static_address(tensor)  # or its graph would first copy them
    module, eager = einfuse.compile(model, {key: x.shape for key, x in feeds.items()}, target), traced(model, tensors)
    torch.compiler.reset()
    compiled = torch.compile(eager, mode="reduce-overhead", dynamic=False)
    engines: dict[str, Callable[[], Any]] = {
        "einfuse": lambda: list(module.run(tensors).values()),
        "eager": functools.partial(eager, *tensors.values()),
        "torch.compile": functools.partial(compiled, *tensors.values()),
    }
    wanted, results = [x.cpu().numpy() for x in engines["eager"]()], {engine: Result() for engine in engines}
    for engine, call in list(engines.items()):
        try:
            outputs = [np.asarray(x.cpu() if isinstance(x, torch.Tensor) else x) for x in call()]
            results[engine].error = checked_error(outputs, wanted)
        except Exception as failure:
            print(f"{engine} on {name} failed: {type(failure).__name__}: {str(failure)[:300]}", file=sys.stderr)
            del engines[engine]
    counts = {
        engine: int(_TURN_SECONDS / min(_turn(call, 1, device) for _ in range(4))) + 1
        for engine, call in engines.items()
    }
    for _, (engine, call) in itertools.product(range(_TURNS), engines.items()):
        results[engine].turns.append(_turn(call, counts[engine], device))
    speedups = {f"vs {engine}": results["einfuse"].speedup_over(result) for engine, result in results.items()}
    times = {engine: result.seconds for engine, result in results.items()}
    return {"name": name, "error": results["einfuse"].error} | times | speedups


def _turn(call: Callable[[], object], count: int, device: str) -> float:
    wait = getattr(torch, device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(count):
        call()
    wait()
    return (time.perf_counter() - start) / count


if __name__ == "__main__":
    typer.run(main)
