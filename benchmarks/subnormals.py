"""What subnormal numbers cost: each graph on ordinary data, and on data that is full of them."""

from collections.abc import Callable

import numpy as np

from benchmarks import graphs, race, scratch
from benchmarks.engines import Array, Job
from benchmarks.report import Column, Report, Row, milliseconds

_ENGINES = ("einfuse", "ort")
_LENGTH = 512
Case = tuple[str, dict[str, Array], dict[str, Array]]  # a graph, its weights and its feeds


def _weights(tiny: bool, *shape: int) -> Array:
    """Every other output channel has decayed, as dead ones do in training."""
    weights = graphs.normal(*shape, seed=1)
    weights[::2] *= 1e-40 if tiny else 1
    return weights


def _product(tiny: bool) -> Case:
    text = "(float[128,768] x) => (float[128,768] y) { y = Gemm<transB=1>(x, w) }"
    return text, {"w": _weights(tiny, 768, 768)}, {"x": graphs.normal(128, 768)}


def _depthwise(tiny: bool) -> Case:
    text = """(float[1,96,56,56] x) => (float[1,96,56,56] y) {
        t = Conv<group=96, pads=[1,1,1,1]>(x, w) y = Relu(t) }"""
    return text, {"w": _weights(tiny, 96, 1, 3, 3)}, {"x": graphs.normal(1, 96, 56, 56)}


def _attention(masked: float) -> Callable[[bool], Case]:
    def case(tiny: bool) -> Case:
        shape = f"float[8,{_LENGTH},64]"
        text = f"""({shape} q, {shape} k, {shape} v, float[{_LENGTH},{_LENGTH}] mask) => ({shape} y) {{
            t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t) m = Add(s, mask) p = Softmax(m) y = MatMul(p, v) }}"""
        feeds = {name: graphs.normal(8, _LENGTH, 64, seed=seed) / 4 for seed, name in enumerate("qkv")}
        return text, {}, feeds | {"mask": np.triu(np.full((_LENGTH, _LENGTH), masked * tiny, np.float32), 1)}

    return case


CASES = {
    "matrix product, subnormal weights": _product,
    "depthwise convolution, subnormal weights": _depthwise,
    "attention, masked by -10000": _attention(-10000),
    "attention, masked by -95": _attention(-95),
}


def run(report: Report, threads: int, turns: int) -> None:
    columns = [Column("case", "name")]
    for engine in _ENGINES:
        columns += [Column(f"{engine}, {data}, ms", f"{engine} {data}", milliseconds) for data in ("plain", "tiny")]
    report.table("subnormals", columns, (_row(name, threads, turns) for name in CASES))


def _row(name: str, threads: int, turns: int) -> Row:
    with scratch.folder() as folder:
        contestants: dict[str, race.Contestant] = {}
        for data in ("plain", "tiny"):
            text, weights, feeds = CASES[name](data == "tiny")
            job = Job(graphs.save(folder / f"{data}.onnx", text, weights), feeds, threads)
            contestants |= {f"{engine} {data}": race.engine(engine, job) for engine in _ENGINES}
        return {"name": name} | {key: x.seconds for key, x in race.race(name, contestants, turns).items()}
