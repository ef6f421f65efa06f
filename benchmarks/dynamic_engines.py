"""The engines, each opened once for feeds of any shapes, and callable from several threads."""

import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from benchmarks.engines import Array, Feeds, Job, openvino_model, ort_session

Model = Callable[[Feeds], Sequence[Array]]


def open_model(engine: str, path: Path, threads: int, state: Mapping[str, str] | None = None) -> Model:
    if engine == "ort":
        session = ort_session(Job(path, {}, threads))
        return lambda feeds: session.run(None, feeds)
    if engine == "openvino":
        return _openvino(path, threads)
    import einfuse

    module = einfuse.compile(path, threads=threads, state=state)
    return lambda feeds: list(module.run(feeds).values())


def _openvino(path: Path, threads: int) -> Model:
    compiled, own = openvino_model(Job(path, {}, threads)), threading.local()

    def run(feeds: Feeds) -> Sequence[Array]:
        if not hasattr(own, "request"):
            own.request = compiled.create_infer_request()
        return list(own.request.infer(feeds, share_inputs=True).values())

    return run
