"""The engines, behind one interface. Each is imported only in the process that runs it."""

import functools
import re
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Feeds = dict[str, Array]
Run = Callable[[], Sequence[Array]]

TOLERANCE = 1e-4
HALF_TOLERANCE = 4e-3
PEERS = {"ort": "ONNX Runtime", "openvino": "OpenVINO"}


@dataclass(frozen=True)
class Job:
    """A model, and how to run it."""

    path: Path
    feeds: Feeds
    threads: int
    records: Path | None = None
    has_second_judge: bool = False  # for graphs small enough for `onnx.reference`

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: value.shape for name, value in self.feeds.items()}

    @staticmethod
    def saved(path: Path, threads: int) -> "Job":
        """MODEL.onnx, with the inputs in MODEL.npz."""
        return Job(path, dict(np.load(path.with_suffix(".npz"))), threads)


def ort_session(job: Job) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.threads
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(job.path, options, providers=["CPUExecutionProvider"])


def ort(job: Job) -> Run:
    return functools.partial(ort_session(job).run, None, job.feeds)


def openvino_model(job: Job, in_float32: bool = True) -> Any:
    """Compiled for the shapes of the job's feeds, if it has any."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or importing OpenVINO reports usage
    import openvino as ov

    core = ov.Core()
    model = core.read_model(job.path)
    if job.feeds:
        model.reshape({name: list(shape) for name, shape in job.shapes.items()})
    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": job.threads}
    return core.compile_model(model, "CPU", config | ({"INFERENCE_PRECISION_HINT": "f32"} if in_float32 else {}))


def openvino(job: Job, in_float32: bool = True) -> Run:
    request = openvino_model(job, in_float32).create_infer_request()
    return lambda: list(request.infer(job.feeds, share_inputs=True, share_outputs=True).values())


def einfuse(job: Job, pinned: bool = True) -> Run:
    import einfuse

    module = einfuse.compile(job.path, shapes=job.shapes if pinned else None, threads=job.threads, records=job.records)
    return lambda: list(module.run(job.feeds).values())


def einfuse_from_tensorflow(job: Job) -> Run:
    """The frozen graph beside the ONNX file, whose converter added `:0` to the names."""
    feeds = {name.removesuffix(":0"): value for name, value in job.feeds.items()}
    return einfuse(Job(job.path.with_suffix(".pb"), feeds, job.threads))


ENGINES: dict[str, Callable[[Job], Run]] = {
    "ort": ort,
    "openvino": openvino,
    "einfuse": einfuse,
    "einfuse_tensorflow": einfuse_from_tensorflow,
    "einfuse_symbolic": functools.partial(einfuse, pinned=False),
}


class WrongOutput(Exception):
    """An engine disagrees with ONNX Runtime."""


def judged_error(outputs: Sequence[Array], job: Job) -> float:
    """ONNX Runtime's float32 sum of a million terms is beyond the tolerance, so a second judge may overrule it."""
    try:
        return checked_error(outputs, ort(job)())
    except WrongOutput:
        if not job.has_second_judge:
            raise
    from onnx.reference import ReferenceEvaluator

    wanted: Any = ReferenceEvaluator(str(job.path)).run(None, job.feeds)
    return checked_error(outputs, wanted)


def checked_error(outputs: Sequence[Array], wanted: Sequence[Array]) -> float:
    """The worst error of any output, relative to that output's largest value."""
    worst = 0.0
    for got, want in zip(outputs, wanted, strict=True):
        if got.shape != want.shape:
            raise WrongOutput(f"the shape is {got.shape}, not {want.shape}")
        error = np.abs(got.astype(float) - want).max(initial=0) / np.abs(want.astype(float)).max(initial=1e-30)
        if not error <= (HALF_TOLERANCE if want.dtype == np.float16 else TOLERANCE):
            raise WrongOutput(f"the relative error is {error:.1e}")
        worst = max(worst, float(error))
    return worst


def first_run(engine: str, path: Path, threads: int) -> dict[str, float]:
    """For a fresh process: the time to import an engine and open a model, that of one run, and the peak memory."""
    job, start = Job.saved(path, threads), time.perf_counter()
    run = ENGINES[engine](job)
    opened = time.perf_counter()
    run()
    finished = time.perf_counter()
    # getrusage would report the parent's peak, if that is higher.
    (peak,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return {"open_seconds": opened - start, "first_run_seconds": finished - opened, "peak_bytes": 1024 * int(peak)}
