"""The commands and their options."""

import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import (
    decoding,
    deployment,
    driving,
    frozen_graph,
    fusion,
    generation,
    matmul,
    models,
    quantized,
    scaling,
    serving,
    startup,
    symbolic,
    torch_compile,
)
from benchmarks.fusion_cases import CASES
from benchmarks.report import Report, processor
from einfuse._target.host import default_threads

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Folder = Annotated[Path, typer.Argument(exists=True, file_okay=False, help="Where write-models put the models.")]
Names = Annotated[list[str] | None, typer.Argument(help="Only these; by default, the whole set.")]
Threads = Annotated[int, typer.Option(min=1, help="For every engine and yardstick.")]
Turns = Annotated[int, typer.Option(min=1, help="How many turns each contestant takes.")]
Json = Annotated[Path | None, typer.Option(help="Save the figures here.")]
Forms = Annotated[list[str] | None, typer.Option(help="int4, or a type of llama.cpp's such as Q4_K_M; may repeat.")]
CORES, TURNS = default_threads(), 21


def _known(names: list[str], known: Collection[str]) -> list[str]:
    if unknown := [name for name in names if name not in known]:
        raise typer.BadParameter(f"there is no {', '.join(unknown)}; choose from: {', '.join(known)}")
    return names


def _paths(folder: Path, names: list[str] | None) -> list[Path]:
    present = sorted(path.stem for path in folder.glob("*.onnx") if path.with_suffix(".npz").exists())
    if not names:
        names = [name for name in models.NAMES if name in present]
        if not names:
            raise typer.BadParameter(f"{folder} holds none of the models; run write-models first")
        if absent := [name for name in models.NAMES if name not in present]:
            print(f"Left out, since {folder} lacks them: {', '.join(absent)}", file=sys.stderr)
    return [folder / f"{name}.onnx" for name in _known(names, present)]


@app.command("write-models")
def write_models_command(folder: Path, names: Names = None) -> None:
    """Write NAME.onnx and its inputs, NAME.npz, for each model. Needs the extra `models`."""
    from benchmarks import write_models

    write_models.write_all(folder, _known(names or list(write_models.MODELS), write_models.MODELS))


@app.command("models")
def models_command(
    folder: Folder,
    names: Names = None,
    threads: Threads = CORES,
    turns: Turns = TURNS,
    json: Json = None,
    chart: Annotated[Path | None, typer.Option(metavar="FILE.svg", help="Draw the race here.")] = None,
) -> None:
    """Race whole models against ONNX Runtime and OpenVINO."""
    paths = _paths(folder, names)
    with Report(threads, json) as report:
        rows = models.run(report, paths, threads, turns)
        if chart:
            from benchmarks.chart import draw

            draw(rows, f"float32, {threads} thread{'s' * (threads > 1)}, {processor()}", chart)


@app.command("startup")
def startup_command(
    folder: Folder, names: Names = None, threads: Threads = CORES, turns: Turns = 3, json: Json = None
) -> None:
    """Time cold compiles, cached starts and the call of a tiny kernel, and measure peak memory."""
    paths = _paths(folder, names)
    with Report(threads, json) as report:
        startup.run(report, paths, threads, turns)


@app.command("costs")
def costs_command(folder: Folder, names: Names = None, threads: Threads = CORES, json: Json = None) -> None:
    """Compare the cost model's prediction for each launch with its measured time."""
    from benchmarks import costs

    paths = _paths(folder, names)
    with Report(threads, json) as report:
        costs.run(report, paths, threads)


@app.command("saved")
def saved_command(
    folder: Folder, names: Names = None, threads: Threads = CORES, turns: Turns = TURNS, json: Json = None
) -> None:
    """Time a saved module's first result from the start of its process, and race it against the compiled one."""
    paths = _paths(folder, names)
    with Report(threads, json) as report:
        deployment.saved(report, paths, threads, turns)


@app.command("fleet")
def fleet_command(
    folder: Folder, names: Names = None, threads: Threads = CORES, turns: Turns = TURNS, json: Json = None
) -> None:
    """Race a module saved for three targets, one of them this host, against one for this host alone."""
    paths = _paths(folder, names)
    with Report(threads, json) as report:
        deployment.fleet(report, paths, threads, turns)


@app.command("export")
def export_command(
    folder: Folder,
    length: Annotated[list[int] | None, typer.Option(min=1, max=512, help="A length to race at; may repeat.")] = None,
    threads: Threads = CORES,
    turns: Turns = TURNS,
    json: Json = None,
) -> None:
    """Race minilm, exported to C, against the same compile in Python. Needs a C compiler."""
    (path,) = _paths(folder, ["minilm"])
    with Report(threads, json) as report:
        deployment.exported(report, path, length or deployment.LENGTHS, threads, turns)


@app.command("driver")
def driver_command(folder: Folder, threads: Threads = CORES, turns: Turns = 5, json: Json = None) -> None:
    """Race loops that grow and sizes from data, and time a call; at a new shape too, if distilgpt2_cache is there."""
    decoder = folder / "distilgpt2_cache.onnx"
    with Report(threads, json) as report:
        driving.run(report, decoder if decoder.exists() else None, threads, turns)


@app.command("load")
def load_command(folder: Folder, name: str = "minilm", threads: Threads = CORES, json: Json = None) -> None:
    """Run a model with too many threads and many callers, and watch memory over many runs and compiles."""
    from benchmarks import load

    (path,) = _paths(folder, [name])
    with Report(threads, json) as report:
        load.run(report, path, threads)


@app.command("matmul")
def matmul_command(shapes: Names = None, threads: Threads = CORES, turns: Turns = TURNS, json: Json = None) -> None:
    """Race matrix products, given as MxKxN, against the FMA peak."""
    if not all(re.fullmatch(r"[1-9]\d*x[1-9]\d*x[1-9]\d*", shape) for shape in shapes or []):
        raise typer.BadParameter("a shape has the form 128x384x384")
    with Report(threads, json) as report:
        matmul.run(report, shapes or matmul.SHAPES, threads, turns)


@app.command("attention")
def attention_command(threads: Threads = CORES, turns: Turns = 7, json: Json = None) -> None:
    """Race causal attention over long sequences against PyTorch."""
    from benchmarks import attention

    with Report(threads, json) as report:
        attention.run(report, attention.SHAPES, threads, turns)


@app.command("subnormals")
def subnormals_command(threads: Threads = CORES, turns: Turns = 5, json: Json = None) -> None:
    """Time contractions on subnormal weights and on masked softmax rows, and on ordinary data."""
    from benchmarks import subnormals

    with Report(threads, json) as report:
        subnormals.run(report, threads, turns)


@app.command("fusion")
def fusion_command(names: Names = None, threads: Threads = CORES, turns: Turns = 11, json: Json = None) -> None:
    """Race the fusion cases against the peers and a plain copy."""
    names = _known(names or list(CASES), CASES)
    with Report(threads, json) as report:
        fusion.run(report, names, threads, turns)


@app.command("symbolic")
def symbolic_command(
    folder: Folder,
    length: Annotated[list[int] | None, typer.Option(min=1, max=512, help="A length to race at; may repeat.")] = None,
    threads: Threads = CORES,
    turns: Turns = TURNS,
    json: Json = None,
) -> None:
    """Check minilm, compiled once, at many sizes, and race it against compiles with pinned shapes."""
    (path,) = _paths(folder, ["minilm"])
    with Report(threads, json) as report:
        symbolic.run(report, path, length or symbolic.LENGTHS, threads, turns)


@app.command("scaling")
def scaling_command(
    folder: Folder,
    names: Names = None,
    nodes: Annotated[list[int] | None, typer.Option(min=1, help="A size of graph to compile; may repeat.")] = None,
    threads: Threads = CORES,
    json: Json = None,
) -> None:
    """Time the compile of large graphs, compare arenas with live memory, and simulate 16 and 64 threads."""
    paths = _paths(folder, names)
    with Report(threads, json) as report:
        scaling.run(report, paths, nodes or scaling.NODES, threads)


@app.command("quantized")
def quantized_command(
    folder: Folder, names: Names = None, threads: Threads = CORES, turns: Turns = TURNS, json: Json = None
) -> None:
    """Race int8 files, and compare each engine's outputs with those of the float32 file."""
    paths = _paths(folder, names or list(quantized.NAMES))
    with Report(threads, json) as report:
        quantized.run(report, paths, threads, turns)


@app.command("precision")
def precision_command(
    folder: Folder, names: Names = None, threads: Threads = CORES, turns: Turns = 7, json: Json = None
) -> None:
    """Measure the matrix units: models at each precision, resnet50_int8 if it is there, and narrow products."""
    from benchmarks import precision

    paths, int8 = _paths(folder, names or list(models.NAMES[:8])), folder / "resnet50_int8.onnx"
    with Report(threads, json) as report:
        precision.models(report, paths, threads, turns)
        if int8.exists():
            quantized.run(report, [int8], threads, turns)
        precision.products(report, threads, turns)


@app.command("decoding")
def decoding_command(
    folder: Folder, names: Names = None, threads: Threads = CORES, turns: Turns = 11, json: Json = None
) -> None:
    """Race greedy decoding with a key-value cache, against the peers and the memory's bandwidth."""
    paths = _paths(folder, names or list(decoding.NAMES))
    with Report(threads, json) as report:
        decoding.run(report, paths, threads, turns)


@app.command("write-language-models")
def write_language_models_command(folder: Path, names: Names = None, form: Forms = None) -> None:
    """Write the files for `generation`. Needs the extras `models` and `bench-generate`."""
    from benchmarks import write_language_models

    for name in _known(names or list(generation.CONTEXTS), generation.CONTEXTS):
        write_language_models.write(folder, name, form or generation.FORMS)


@app.command("generation")
def generation_command(
    folder: Folder,
    names: Names = None,
    form: Forms = None,
    context: Annotated[list[int] | None, typer.Option(min=1, max=7900, help="A prompt's length; may repeat.")] = None,
    part: Annotated[list[str] | None, typer.Option(help="speed, quality or start; may repeat.")] = None,
    prompts: Annotated[int, typer.Option(min=1, help="How many turns each takes at a prompt.")] = 3,
    threads: Threads = CORES,
    turns: Annotated[int, typer.Option(min=1, max=36, help="How many turns each takes at decoding.")] = 9,
    json: Json = None,
) -> None:
    """Race language models against llama.cpp and ONNX Runtime; compare perplexities; time a start and its memory."""
    names, every = _known(names or list(generation.CONTEXTS), generation.CONTEXTS), ["speed", "quality", "start"]
    cases, parts = [(name, x) for name in names for x in form or generation.FORMS], _known(part or every, every)
    with Report(threads, json) as report:
        if "speed" in parts:
            sized = [(name, x, context or generation.CONTEXTS[name]) for name, x in cases]
            generation.speed(report, folder, sized, threads, prompts, turns)
        if "quality" in parts:
            generation.quality(report, folder, cases, threads)
        if "start" in parts:
            generation.start(report, folder, cases, threads)


@app.command("serving")
def serving_command(folder: Folder, threads: Threads = CORES, turns: Turns = 7, json: Json = None) -> None:
    """Race minilm on batches of mixed lengths, and measure its latency under concurrent callers."""
    (path,) = _paths(folder, ["minilm"])
    with Report(threads, json) as report:
        serving.run(report, path, threads, turns)


@app.command("libraries")
def libraries_command(
    folder: Annotated[Path, typer.Argument(file_okay=False, help="Where exported models and results are kept.")],
    names: Names = None,
    checks: Annotated[bool, typer.Option("--check/--no-check", help="Compare the results first.")] = True,
    threads: Threads = CORES,
    turns: Annotated[int, typer.Option(min=0, help="0 leaves the race out.")] = 7,
    json: Json = None,
) -> None:
    """Check libraries of ONNX Runtime's on einfuse, and race their models. Needs the extra `libraries`."""
    from benchmarks.libraries import compare, uses

    names = _known(names or list(uses.USES), uses.USES)
    folder.mkdir(parents=True, exist_ok=True)
    if checks and not compare.check(names, folder.absolute()):
        raise typer.Exit(1)
    if turns:
        with Report(threads, json) as report:
            compare.run(report, names, folder.absolute(), threads, turns)


@app.command("tensorflow")
def tensorflow_command(
    graph: Annotated[Path, typer.Argument(exists=True, help="NAME.pb, with NAME.onnx and NAME.npz beside it.")],
    threads: Threads = CORES,
    turns: Turns = TURNS,
    json: Json = None,
) -> None:
    """Race a frozen TensorFlow graph against the same model as an ONNX file. Needs the extra `tensorflow`."""
    with Report(threads, json) as report:
        frozen_graph.run(report, graph, threads, turns)


@app.command("torch")
def torch_command(names: Names = None, threads: Threads = CORES, turns: Turns = TURNS, json: Json = None) -> None:
    """Race torch.compile against Inductor, first calls included. Needs the extra `models` and a C++ compiler."""
    names = _known(names or list(torch_compile.MODELS), torch_compile.MODELS)
    with Report(threads, json) as report:
        torch_compile.run(report, names, threads, turns)


@app.command("search")
def search_command(
    names: Names = None,
    seconds: Annotated[float, typer.Option(min=0, help="For each search from scratch; 0 leaves them out.")] = 60,
    trials: Annotated[int, typer.Option(min=0, help="For evolution and for chance; 0 leaves them out.")] = 120,
    seeds: Annotated[int, typer.Option(min=1)] = 3,
    threads: Threads = CORES,
    json: Json = None,
) -> None:
    """Search kernels without the analytic schedule, race evolution against chance, and test the cost model."""
    from benchmarks import search

    with Report(threads, json) as report:
        if seconds:
            search.from_scratch(report, _known(names or list(search.ALONE), search.KERNELS), seconds, threads)
        if trials:
            search.against_chance(report, _known(names or list(search.KERNELS), search.KERNELS), trials, seeds, threads)


@app.command("numpy")
def numpy_command(names: Names = None, threads: Threads = CORES, turns: Turns = TURNS, json: Json = None) -> None:
    """Race plain NumPy functions under einfuse.jit against NumPy and jax.jit. Needs the package `jax`."""
    from benchmarks import numpy_functions

    with Report(threads, json) as report:
        numpy_functions.run(report, _known(names or list(numpy_functions.CASES), numpy_functions.CASES), threads, turns)


@app.command("operators")
def operators_command(
    folder: Annotated[Path, typer.Argument(help="For what tuning finds. What it already holds is not tuned again.")],
    names: Names = None,
    seconds: Annotated[float, typer.Option(min=1, help="Of tuning, for each operator and each tuner.")] = 30,
    tvm: Annotated[bool, typer.Option(help="Also tune with MetaSchedule. Needs `apache-tvm` and `xgboost`.")] = False,
    threads: Threads = CORES,
    turns: Annotated[int, typer.Option(min=0, help="Of each contestant; 0 only tunes.")] = TURNS,
    json: Json = None,
) -> None:
    """Tune the operators of the Ansor paper, and race them against PyTorch."""
    from benchmarks import operators
    from benchmarks.operators.table import OPERATORS

    folder.mkdir(parents=True, exist_ok=True)
    for name in (names := _known(names or list(OPERATORS), OPERATORS)):
        operators.tune(name, folder, seconds, threads, tvm)
    if turns:
        with Report(threads, json) as report:
            operators.run(report, names, folder, threads, turns, tvm)


@app.command("tuning")
def tuning_command(
    folder: Folder,
    names: Names = None,
    seconds: Annotated[float, typer.Option(min=1, help="For each model, compilation included.")] = 120,
    keep: Annotated[Path | None, typer.Option(exists=True, help="Keep the records in this folder.")] = None,
    threads: Threads = CORES,
    turns: Turns = TURNS,
    json: Json = None,
) -> None:
    """Tune whole models, and race each against its default."""
    from benchmarks import tuning

    paths = _paths(folder, names)
    with Report(threads, json) as report:
        tuning.run(report, paths, seconds, threads, turns, keep)


if __name__ == "__main__":
    app(prog_name="python -m benchmarks")
