"""The commands and their options."""

import dataclasses
import io
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from einfuse._api.onnxruntime.replacement import execute
from einfuse._base.errors import Error, UnsupportedError
from einfuse._build.tuning import describe_use
from einfuse._cli import bench, cache, explain, export, profile, run, tune
from einfuse._cli.feeds import parse_shapes, read_arrays
from einfuse._cli.page.document import page_of
from einfuse._cli.subject import Report, open_model, prepare, print_preamble
from einfuse._cli.terminal import compile_progress, plain_lines
from einfuse._host.export.folder import check_name, file_names
from einfuse._runtime.plan import RecordUse
from einfuse._target.systems import HOST

app = typer.Typer(
    help="Compile tensor expressions and ONNX models to native code, and run them.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(cache.app, name="cache")

Model = Annotated[
    str,
    typer.Argument(
        help="An .onnx or .efm file, FILE.py:FUNCTION, einstein_v2 text or its file, or hf:OWNER/REPO/PATH."
    ),
]
Inputs = Annotated[Path | None, typer.Option(metavar="X.npz", help="The inputs by name; else seeded random ones.")]
Shapes = Annotated[list[str] | None, typer.Option(metavar="NAME=1x3x224x224", help="Pin an input's shape; may repeat.")]
Target = Annotated[
    str, typer.Option(help="cpu for this host, cpu:<LLVM cpu name>, cuda, cuda:<architecture> or opencl.")
]
Targets = Annotated[
    list[str] | None,
    typer.Option(
        help="cpu (this host, the default), cpu:<LLVM cpu name>, cuda[:<architecture>] or opencl. CPUs may repeat."
    ),
]
Threads = Annotated[int | None, typer.Option(help="By default, the physical cores that this process may use.")]
Records = Annotated[Path | None, typer.Option(metavar="FILE.jsonl", help="Use what tune recorded here.")]
Precision = Annotated[str, typer.Option(help="highest; or high or medium, which let float32 products use bfloat16.")]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


@app.command("run")
def run_command(
    model: Model,
    inputs: Inputs = None,
    output: Annotated[Path | None, typer.Option(metavar="Y.npz", help="Save the outputs here.")] = None,
    shape: Shapes = None,
    target: Targets = None,
    threads: Threads = None,
    records: Records = None,
    precision: Precision = "highest",
    as_json: Json = False,
) -> None:
    """Run a model, and print a summary of its outputs and its time."""
    subject = prepare(model, inputs, shape or [], target, threads, records, [output], precision=precision)
    report = subject.report() | run.measure(subject, output)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _introduce(report, records)
        run.show(report)


@app.command("bench")
def bench_command(
    model: Model,
    inputs: Inputs = None,
    output: Annotated[Path | None, typer.Option(help="Also save the report here, as JSON.")] = None,
    shape: Shapes = None,
    target: Targets = None,
    threads: Threads = None,
    records: Records = None,
    precision: Precision = "highest",
    seconds: Annotated[float, typer.Option(min=0, help="How long to time it for.")] = 2,
    by_kernel: Annotated[bool, typer.Option("--profile", help="Time each kernel, and the barriers.")] = False,
    top: Annotated[int, typer.Option(min=1, help="How many of the slowest kernels the profile lists.")] = 20,
    as_json: Json = False,
) -> None:
    """Time a model against the peak of this machine."""
    subject = prepare(model, inputs, shape or [], target, threads, records, [output], precision=precision)
    report = subject.report() | bench.measure(subject, seconds)
    if by_kernel:
        report |= profile.measure(subject, seconds)
    if output:
        output.write_text(json.dumps(report, indent=2) + "\n")
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _introduce(report, records)
        bench.show(report)
        if by_kernel:
            profile.show(report, top)


@app.command("explain")
def explain_command(
    model: Model,
    inputs: Inputs = None,
    output: Annotated[Path | None, typer.Option(help="Save the explanation here instead of printing it.")] = None,
    shape: Shapes = None,
    target: Targets = None,
    threads: Threads = None,
    records: Records = None,
    precision: Precision = "highest",
    kernel: Annotated[int | None, typer.Option(help="Only the kernel of this number.")] = None,
    ir: Annotated[explain.Form | None, typer.Option(help="Print this form of the program.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Time the kernels, and write a page.")] = None,
    as_json: Json = False,
) -> None:
    """Print each kernel: its source nodes, why it ends there, its schedule and its costs."""
    if html and (output or ir or as_json or kernel is not None):
        raise typer.BadParameter("--html takes none of --output, --kernel, --ir and --json")
    subject = prepare(model, inputs, shape or [], target, threads, records, [output, html], precision=precision)
    if html:
        html.write_text(page_of(subject), "utf-8")
        _introduce(subject.report(), records)
        return
    report = subject.report() | explain.describe(subject, kernel, ir)
    text = json.dumps(report, indent=2) if as_json else explain.text_of(report)
    if output:
        output.write_text(text + "\n", "utf-8")
        return
    if not as_json:
        _introduce(report, records)
        print()
    print(text)


@app.command("export")
def export_command(
    model: Model,
    output: Annotated[Path, typer.Option(metavar="DIR", help="Write the files here.")],
    name: Annotated[str, typer.Option(help="What the files and the C functions are called.")] = "model",
    system: Annotated[str, typer.Option(help="linux, macos or windows; by default, this one.")] = HOST,
    state: Annotated[
        list[str] | None, typer.Option(metavar="INPUT=OUTPUT", help="Let this output grow in place; may repeat.")
    ] = None,
    inputs: Inputs = None,
    shape: Shapes = None,
    target: Targets = None,
    threads: Threads = None,
    records: Records = None,
    precision: Precision = "highest",
    as_json: Json = False,
) -> None:
    """Write a model as a C library that needs no Python: code, a header, the weights and an example."""
    check_name(name)
    subject = prepare(
        model,
        inputs,
        shape or [],
        target,
        threads,
        records,
        [output / file for file in file_names(name, system)],
        state or [],
        precision=precision,
    )
    if subject.module._executable is None:
        raise UnsupportedError("the values of this model's inputs decide its shapes, so it has no one code to export")
    report = export.write(subject, output, name, system)
    if as_json:
        print(json.dumps(report | {"records": subject.module.records._asdict()}, indent=2))
    else:
        export.show(report)
        if records:
            print(plain_lines(describe_use(subject.module.records, records)))


@app.command("tune")
def tune_command(
    model: Model,
    seconds: Annotated[float, typer.Option(help="About how long to take, compilation included.")] = 120,
    records: Annotated[Path, typer.Option(metavar="FILE.jsonl", help="Resume from this file, and add to it.")] = Path(
        "tuning.jsonl"
    ),
    inputs: Inputs = None,
    output: Annotated[Path | None, typer.Option(help="Also save the report here, as JSON.")] = None,
    shape: Shapes = None,
    target: Target = "cpu",
    threads: Threads = None,
    precision: Precision = "highest",
    tolerance: Annotated[
        float | None, typer.Option(help="Pick precisions for outputs within this share of their largest value.")
    ] = None,
    cluster: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run the trials on this Ray cluster.")] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE.svg", help="Draw the best time against elapsed time.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Search for faster schedules, and record them for --records."""
    from einfuse._api.tune import tune_watched

    if plot:
        tune.check_plot(plot)
    shapes, feeds = parse_shapes(shape or []), read_arrays(inputs) if inputs else None
    source, shapes = open_model(model, shapes, feeds, [inputs], [records, output, plot])
    with tune.live_progress(seconds) as watch:
        result = tune_watched(
            source, seconds, records, shapes, target, threads, feeds, cluster, watch, precision, tolerance
        )
    text = json.dumps(dataclasses.asdict(result), indent=2)
    if as_json:
        print(text)
    else:
        tune.show(result, records)
    if output:
        output.write_text(text + "\n")
    if plot:
        tune.plot(result, plot)
    if result.interrupted:
        raise typer.Exit(130)


@app.command("generate")
def generate_command(
    model: Annotated[str, typer.Argument(help="A .gguf or .onnx file, a model's folder, or hf:OWNER/REPO[/path].")],
    prompt: Annotated[str | None, typer.Argument(help="If it is left out, standard input.")] = None,
    max_new_tokens: Annotated[int, typer.Option(help="Stop after so many.")] = 256,
    temperature: Annotated[float | None, typer.Option(help="Sample, instead of picking the likeliest token.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample among so many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample among the likeliest that add up to this share.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeat.")] = None,
    chat: Annotated[bool, typer.Option(help="Whether the prompt goes through the model's chat template.")] = True,
    threads: Threads = None,
    precision: Annotated[str, typer.Option(help="highest, high or medium.")] = "highest",
) -> None:
    """Print a language model's answer as it comes, and then its tokens a second."""
    from einfuse._api.generation.sampling import Sampler
    from einfuse._api.generation.text import begin
    from einfuse._cli import generate

    sampler = Sampler(temperature, top_k, top_p, seed)
    if prompt is None:
        if sys.stdin.isatty():
            print("Type a prompt, and end it with Ctrl-D.", file=sys.stderr)
        prompt = sys.stdin.read().removeprefix("\ufeff").removesuffix("\n")
    with compile_progress() as progress:
        generation = begin(model, prompt, max_new_tokens, sampler, chat, threads, precision, progress)
    generate.show(generation)


@app.command("exec", context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})
def exec_command(
    script: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGS]...", help="Or -m MODULE, as for python.")],
) -> None:
    """Run a Python script with einfuse in the place of ONNX Runtime."""
    execute(script)


def _introduce(report: Report, records: Path | None) -> None:
    print_preamble(report)
    if records:
        print(plain_lines(describe_use(RecordUse(**report["records"]), records)))


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows has a code page that lacks most characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="einfuse")
    except (Error, OSError) as error:
        print(f"einfuse: {plain_lines(str(error))}", file=sys.stderr)
        sys.exit(1)
