"""One use in a fresh process: `trial NAME FOLDER ENGINE`. It saves the results, and some calls to race on."""

import importlib
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.libraries.uses import USES, speech

_CALLS_A_MODEL = 2


@dataclass(frozen=True)
class Trial:
    """`calls` has the first and the latest feeds of each model, by its path and its threads, if their shapes differ."""

    results: dict[str, Any]
    calls: dict[tuple[str, int], list[dict[str, Any]]]


def _trial(name: str, folder: Path, engine: str) -> Trial:
    if engine == "einfuse":
        importlib.import_module("einfuse").replace_onnxruntime()
    runtime, calls = importlib.import_module("onnxruntime"), dict[tuple[str, int], list[dict[str, Any]]]()
    if name in ("whisper", "silero_vad", "faster_whisper_vad"):
        speech(folder)
    if name in ("embedding", "reranking", "whisper") and not (folder / name).exists():
        USES[name](folder)  # exporting runs models of its own
    session = runtime.InferenceSession
    opened, run = session.__init__, session.run

    def recording(self: Any, names: Any, feeds: dict[str, Any], *rest: Any) -> Any:
        seen = calls.setdefault((str(self._model_path), self.get_session_options().intra_op_num_threads), [])
        if not seen or list(map(np.shape, feeds.values())) != list(map(np.shape, seen[0].values())):
            types = {x.name: "int32" for x in self.get_inputs() if x.type == "tensor(int32)"}  # some feed lists
            seen[_CALLS_A_MODEL - 1 :] = [{key: np.array(value, types.get(key)) for key, value in feeds.items()}]
        return run(self, names, feeds, *rest)

    def unoptimised(self: Any, path: Any) -> None:
        options = runtime.SessionOptions()
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        opened(self, path, options)

    session.run, session.__init__ = recording, unoptimised if engine == "unoptimised" else opened
    results = {key: np.asarray(value) for key, value in USES[name](folder).items()}
    assert session.__module__.startswith("einfuse") == (engine == "einfuse")
    return Trial(results, calls)


if __name__ == "__main__":
    name, folder, engine = sys.argv[1:]
    (Path(folder) / f"{name}.{engine}.pickle").write_bytes(pickle.dumps(vars(_trial(name, Path(folder), engine))))
