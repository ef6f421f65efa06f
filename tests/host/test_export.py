"""`einfuse export`. What needs a C compiler, a cross compiler or QEMU is skipped without it."""

import ctypes
import os
import platform
import random
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import numpy as np
import onnx
import pytest
from support import DOCS, EFFORT, assert_close, assert_same, guarded, onnx_model, onnx_runtime
from support.guard_pages import fenced
from support.random_models import RandomModel
from support.random_programs import RandomProgram
from typer.testing import CliRunner

import einfuse
from einfuse._base.machine_code import assembly
from einfuse._cli.main import app
from einfuse._host.export.folder import export, file_names
from einfuse._host.export.processor import requirements
from einfuse._host.samples import pick_sizes
from einfuse._runtime.sizing import bind_sizes
from einfuse._target.cpu import NAMED
from einfuse._tensor.interpreter import interpret

STRICT = ["-std=c99", "-O1", "-Wall", "-Wextra", "-pedantic", "-Werror"]
SHARED = ["-L.", "-lmodel", "-Wl,-rpath,$ORIGIN"]
ARM_COMPILER = "aarch64-linux-gnu-gcc"
WINDOWS_COMPILER = "x86_64-w64-mingw32-gcc"
RNG = np.random.default_rng(0)
LAYERS = onnx_model(
    """(int64[b,s] ids) => (float[b,s,48] y, float[b,48] mean) <int64[1] one = {1}> {
        e = Gather(words, ids) q = MatMul(e, w) k = Transpose<perm=[0,2,1]>(e) a = MatMul(q, k) p = Softmax(a)
        h = MatMul(p, e) y = Tanh(h) mean = ReduceMean<keepdims=0>(y, one) }""",
    words=RNG.standard_normal((100, 48), np.float32) / 3,
    w=RNG.standard_normal((48, 48), np.float32) / 3,
)


def needs(*programs):
    """The commands here are those of POSIX."""
    has_all = os.name == "posix" and all(map(shutil.which, programs))
    return pytest.mark.skipif(not has_all, reason=f"needs {' and '.join(programs)}")


def command(model, folder, *options):
    onnx.save(model, path := folder.with_suffix(".onnx"))
    return CliRunner().invoke(app, ["export", str(path), "--output", str(folder), *options], catch_exceptions=False)


def exported(module, folder):
    executable = module._compiled()
    export(folder, "model", [executable.program], executable.weights, pick_sizes(executable.program))
    return executable.program


def build_example(folder, compiler="cc", *linking):
    subprocess.run(
        [compiler, *STRICT, "example.c", *linking, "-lm", "-pthread", "-o", "example"], cwd=folder, check=True
    )


def run_example(folder, plan, feeds, like, *prefix, threads=0, seed=0):
    """The outputs of the example program, with the types and shapes of those in `like`."""
    arrays = [feeds[feed.name] for feed in plan.feeds]
    for number, array in enumerate(arrays):
        array.tofile(folder / f"input{number}.bin")
    sizes = map(str, bind_sizes(plan.feeds, [array.shape for array in arrays]).values())
    subprocess.run(
        [*prefix, "./example", "-d", ".", "-t", str(threads), "-s", str(seed), *sizes],
        cwd=folder,
        check=True,
        timeout=100,
    )
    return {
        name: np.fromfile(folder / f"output{number}.bin", array.dtype).reshape(array.shape)
        for number, (name, array) in enumerate(like.items())
    }


class Library:
    """An export, called as a C program would call it."""

    def __init__(self, folder, threads=0, weights="model.weights"):
        self.c, self.session = ctypes.CDLL(str(folder / file_names("model")[-1])), ctypes.c_void_p()
        self.c.model_message.restype = ctypes.c_char_p
        self.check(self.c.model_open(bytes(folder / weights), threads, ctypes.byref(self.session)))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.c.model_close(self.session)

    def check(self, status):
        if status:
            raise RuntimeError(self.c.model_message(status).decode())

    def shape(self, sizes, output, rank):
        shape = (ctypes.c_int64 * rank)()
        self.check(self.c.model_output_shape((ctypes.c_int64 * len(sizes))(*sizes), output, shape))
        return tuple(shape)

    def run(self, plan, feeds, at_end=True):
        inputs = [guarded(feeds[feed.name], at_end) for feed in plan.feeds]
        sizes = list(bind_sizes(plan.feeds, [array.shape for array in inputs]).values())
        outputs = {
            port.name: fenced(self.shape(sizes, k, len(port.shape)), port.dtype.numpy, at_end)
            for k, port in enumerate(plan.results)
        }
        pointers = [(ctypes.c_void_p * len(xs))(*(x.ctypes.data for x in xs)) for xs in (inputs, outputs.values())]
        self.check(self.c.model_run(self.session, (ctypes.c_int64 * len(sizes))(*sizes), *pointers))
        return outputs


def ids(*shape):
    return {"ids": np.random.default_rng(shape).integers(100, size=shape)}


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    """The folder that `LAYERS` was exported to, and the same model as a module."""
    folder = tmp_path_factory.mktemp("export") / "layers"
    assert command(LAYERS, folder, "--threads", "2").exit_code == 0
    return folder, einfuse.compile(LAYERS, threads=2)


@needs("cc")
@pytest.mark.parametrize("linking", [["model.o"], pytest.param(SHARED, marks=pytest.mark.linux)])
def test_the_example_gives_the_bits_that_python_gives(layers, linking):
    folder, module = layers
    build_example(folder, "cc", *linking)
    printed = subprocess.run(["./example"], cwd=folder, check=True, capture_output=True, text=True).stdout
    assert "y: float32[1, 128, 48]" in printed and "ms a run" in printed
    for threads, feeds in [(0, ids(1, 7)), (1, ids(2, 130)), (5, ids(3, 301))]:
        expected = module.run(feeds)
        assert_same(run_example(folder, module._compiled().program, feeds, expected, threads=threads), expected)


@needs("cc")
def test_the_program_in_the_manual(layers):
    (source,) = re.findall(r"```c\n(.*?)```", (DOCS / "deployment.md").read_text("utf-8"), re.DOTALL)
    folder = layers[0].with_name("manual")
    command(onnx_model("(int64[b,s] ids) => (float[b,s] y) { y = Gather(w, ids) }", w=np.arange(10, dtype="f")), folder)
    (folder / "example.c").write_text(source)
    build_example(folder, "cc", "model.o")
    assert float(subprocess.check_output(["./example"], cwd=folder)) == 7


@pytest.mark.linux
@needs("cc", "readelf", "nm")
def test_the_library_needs_only_the_c_library_and_shows_only_its_interface(layers):
    def lines(*arguments):
        return subprocess.run(arguments, cwd=layers[0], check=True, capture_output=True, text=True).stdout

    assert set(re.findall(r"NEEDED.*\[(\w+)", lines("readelf", "-d", "libmodel.so"))) <= {"libc", "libm", "libpthread"}
    shown = lines("nm", "--extern-only", "--defined-only", "--format=just-symbols", "model.o").split()
    assert sorted(shown) == sorted(re.findall(r"(model_\w+)\(", (layers[0] / "model.h").read_text()))


@needs("cc")
def test_a_session_serves_rising_and_falling_sizes_from_many_threads(layers):
    folder, module = layers
    cases = [ids(*shape) for shape in [(1, 1), (2, 257), (0, 5), (1, 33), (4, 400), (1, 0), (2, 257)]] * 3
    with Library(folder, threads=3) as library, ThreadPoolExecutor(4) as executor:
        results = list(executor.map(lambda feeds: library.run(module._compiled().program, feeds), cases))
    for actual, feeds in zip(results, cases, strict=True):
        assert_same(actual, module.run(feeds))


@pytest.mark.linux
@needs("cc")
def test_closing_a_session_ends_its_threads(layers):
    before = set(os.listdir("/proc/self/task"))
    with Library(layers[0], threads=6):
        started = set(os.listdir("/proc/self/task")) - before
    assert len(started) == 5
    # A thread that has been joined may stay listed for a moment.
    assert any(started.isdisjoint(os.listdir("/proc/self/task")) for _ in range(100_000))


@needs("cc")
def test_each_mistake_has_its_message(layers):
    folder, module = layers
    plan, weights = module._compiled().program, (folder / "model.weights").read_bytes()
    for content in (weights[:-1], weights + b"\0", weights[:99] + bytes([weights[99] ^ 1]) + weights[100:]):
        (folder / "other.weights").write_bytes(content)
        with pytest.raises(RuntimeError, match="damaged, or belong to another export"):
            Library(folder, weights="other.weights")
    with pytest.raises(RuntimeError, match="cannot be opened"):
        Library(folder, weights="absent")
    with pytest.raises(RuntimeError, match="argument is out of range"):
        Library(folder, threads=-1)
    with Library(folder) as library:
        for sizes, output, message in [
            ([1, -1], 0, "size s is negative"),
            ([1, 2**45], 0, "too large for memory"),
            ([2**40, 2**40], 0, "too large to compute with"),
            ([1, 1], 2, "argument is out of range"),
        ]:
            with pytest.raises(RuntimeError, match=message):
                library.shape(sizes, output, 3)
        with pytest.raises(RuntimeError, match="not enough memory"):
            library.check(library.c.model_run(library.session, (ctypes.c_int64 * 2)(2**6, 2**21), None, None))
        with pytest.raises(RuntimeError, match="index that comes from the data"):
            library.run(plan, {"ids": np.array([[1, 100]])})
        assert_same(library.run(plan, ids(1, 9)), module.run(ids(1, 9)))
        assert library.c.model_message(-1) == library.c.model_message(10**6) == b"unknown status"


@needs("cc")
@pytest.mark.parametrize("seed", range(8 * EFFORT))
def test_a_random_program(seed, tmp_path):
    case = RandomProgram(seed + 3_000_000, most_stages=8)
    plan = exported(einfuse.compile(case.program, threads=2), tmp_path)
    with Library(tmp_path, threads=1 + seed % 4) as library:
        for feeds in case.trials():
            assert_same(library.run(plan, feeds, at_end=seed % 3), interpret(case.program, feeds), case.program)


@needs("cc")
@pytest.mark.parametrize("seed", range(2, 2 + 2 * EFFORT))
def test_a_random_network(seed, tmp_path):
    case = RandomModel(seed)
    plan = exported(module := einfuse.compile(case.model, threads=2), tmp_path)
    with Library(tmp_path, threads=2 + seed % 2) as library:
        for feeds in (case.feeds(), case.feeds(smallest=True), case.feeds()):
            assert_same(library.run(plan, feeds), module.run(feeds))


@needs(ARM_COMPILER, "qemu-aarch64")
@pytest.mark.parametrize("seed", [None, *range(2, 2 + EFFORT)])
def test_code_for_aarch64_runs_under_emulation(seed, tmp_path):
    case = None if seed is None else RandomModel(seed)
    model, trials = (case.model, [case.feeds(), case.feeds()]) if case else (LAYERS, [ids(1, 5), ids(2, 131)])
    plan = exported(einfuse.compile(model, target="cpu:neoverse-n1", threads=2), tmp_path)
    assert (tmp_path / "libmodel.so").read_bytes()[18] == 183  # the machine, in ELF's header
    build_example(tmp_path, ARM_COMPILER, "model.o", "-static")
    for feeds in trials:
        expected = onnx_runtime(model)(feeds)
        assert_close(run_example(tmp_path, plan, feeds, expected, "qemu-aarch64", "-cpu", "neoverse-n1"), expected)


@needs("cc", "qemu-x86_64")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the example is built for x86-64")
@pytest.mark.parametrize(
    ("level", "too_old", "enough"), [(2, "Conroe", "Nehalem"), (3, "SandyBridge", "Haswell"), (4, "Haswell", None)]
)
def test_an_older_processor_gets_a_message_and_no_illegal_instruction(level, too_old, enough, tmp_path):
    command(LAYERS, folder := tmp_path / "out", "--target", f"cpu:x86-64-v{level}", "--shape", "ids=1x9")
    build_example(folder, "cc", "model.o")
    done = subprocess.run(["qemu-x86_64", "-cpu", too_old, "./example"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 1 and "this processor lacks instructions" in done.stderr
    if enough:
        subprocess.run(["qemu-x86_64", "-cpu", enough, "./example"], cwd=folder, capture_output=True, check=True)


@needs(ARM_COMPILER, "qemu-aarch64")
def test_an_arm_core_without_dot_products_gets_a_message(tmp_path):
    executable = einfuse.compile(LAYERS, {"ids": (1, 9)}, "cpu:neoverse-n1")._compiled()
    plan = replace(executable.program, target=replace(executable.program.target, features=("neon", "dotprod")))
    export(tmp_path, "model", [plan], executable.weights, {})
    build_example(tmp_path, ARM_COMPILER, "model.o", "-static")
    old, new = (
        subprocess.run(["qemu-aarch64", "-cpu", core, "./example"], cwd=tmp_path, capture_output=True, text=True)
        for core in ("cortex-a72", "neoverse-n1")
    )
    assert (old.returncode, new.returncode) == (1, 0) and "this processor lacks instructions" in old.stderr


@needs("cc", "qemu-x86_64")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the example is built for x86-64")
def test_one_library_picks_the_code_for_each_processor(tmp_path):
    """Only with AVX2 are products fused with sums, so the bits tell which code ran."""
    model = onnx_model(
        "(float[5,96] x) => (float[5,80] y) { y = MatMul(x, w) }", w=RNG.standard_normal((96, 80), np.float32)
    )
    command(model, folder := tmp_path / "out", *(f"--target=cpu:x86-64-v{k}" for k in (2, 4, 3)), "--threads=2")
    build_example(folder, "cc", "model.o")
    feeds = {"x": RNG.standard_normal((5, 96), np.float32)}
    for core, level in (("Nehalem", 2), ("Haswell", 3)):
        module = einfuse.compile(model, target=f"cpu:x86-64-v{level}", threads=2)
        expected = module.run(feeds)
        assert_same(
            run_example(folder, module._compiled().program, feeds, expected, "qemu-x86_64", "-cpu", core), expected
        )
    assert_close(run_example(folder, module._compiled().program, feeds, expected), expected)
    with pytest.raises(einfuse.Error, match="one architecture"):
        command(model, folder, "--target=cpu:x86-64-v3", "--target=cpu:neoverse-n1")


@pytest.mark.parametrize(("target", "machine"), [("cpu:apple-m1", 12), ("cpu:x86-64-v3", 7)])
def test_an_export_for_macos_is_a_mach_o_object(target, machine, tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    command(LAYERS, folder := tmp_path / "out", "--system=macos", "--target", target, "--shape=ids=1x9")
    code = (folder / "model.o").read_bytes()
    assert code[:8] == bytes([0xCF, 0xFA, 0xED, 0xFE, machine, 0, 0, 1]) and b"\0_model_run\0" in code
    assert b"getauxval" not in code


@needs(WINDOWS_COMPILER, "wine")
@pytest.mark.skipif("WINEPREFIX" not in os.environ, reason="needs a prefix of Wine")
def test_a_dll_for_windows_gives_the_bits_that_python_gives(layers, tmp_path):
    command(LAYERS, folder := tmp_path / "out é", "--system=windows", "--threads=2")
    subprocess.run([WINDOWS_COMPILER, *STRICT, "example.c", "model.dll", "-o", "example.exe"], cwd=folder, check=True)
    (folder / "example.exe").rename(folder / "example")
    module, feeds = layers[1], ids(3, 301)
    expected = module.run(feeds)
    assert_same(run_example(folder, module._compiled().program, feeds, expected, "wine", threads=3), expected)


def test_every_named_processor_can_be_checked_for():
    for target in NAMED.values():
        assert requirements(target)


@pytest.mark.parametrize(
    ("graph", "shape"),
    [
        ("(float[128,384] x) => (float[?,?] y) { t = MatMul(x, w) y = Relu(t) }", (384, 1536)),
        ("(float[n,384] x) => (float[?,?] y) { t = MatMul(x, w) y = Erf(t) }", (384, 384)),
        ("(float[1,64,28,28] x) => (float[?,?,?,?] y) { y = Conv<strides=[2,2]>(x, w) }", (128, 64, 3, 3)),
    ],
    ids=["matmul", "symbolic", "convolution"],
)
def test_the_hot_loop_for_avx512_has_wide_multiply_adds_and_no_spills(graph, shape):
    module = einfuse.compile(onnx_model(graph, w=RNG.standard_normal(shape, np.float32)), target="cpu:sapphirerapids")
    text = "".join(assembly(kernel.source, "x86_64-unknown-linux-gnu", "x86-64-v4") for kernel in module.kernels)
    # A block that jumps to its own label is an innermost loop.
    loops = [body for _, body in re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\tj\w+\t\1\n", text, re.MULTILINE)]
    hot = max(loops, key=lambda loop: loop.count("vfmadd231ps"))
    totals = set(re.findall(r"vfmadd231ps\t.*, (%\w+)\n", hot))
    assert len(totals) >= 16 and all(total.startswith("%zmm") for total in totals)
    assert not re.search(r"\(%rsp.*mm|mm.*\(%rsp", hot) and not re.search(r"\tvmov\w+\t%zmm\d+, .*\(", hot), hot


def test_without_a_linker_all_but_the_shared_library_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    (folder := tmp_path / "out").mkdir()
    (folder / "libnet.so").write_text("of an earlier export")
    result = command(LAYERS, folder, "--name", "net", "--system", "linux", "--shape", "ids=1x9")
    assert result.exit_code == 0 and "\nNo shared library" in result.output
    assert sorted(os.listdir(folder)) == ["example.c", "net.h", "net.o", "net.weights"]
    assert (folder / "net.o").read_bytes().startswith(b"\x7fELF")


@needs("cc")
def test_names_stay_text(tmp_path):
    name = '*/ "\\ ??/ \n;error $name %s {} \\00 é\x017'
    model = onnx_model("(float[n] x, float[m] z) => (float[1] y) { y = MatMul(x, z) }")
    (node,), (feed, _) = model.graph.node, model.graph.input
    node.name = node.input[0] = feed.name = feed.type.tensor_type.shape.dim[0].dim_param = name
    command(model, folder := tmp_path / "out")
    build_example(folder, "cc", "model.o")
    printed = subprocess.run(["./example", "3", "3"], cwd=folder, capture_output=True, check=True).stdout.decode()
    assert f"{name} = 3" in printed and f"{name}: float32[3]" in printed
    assert (
        f"MatMul '{name}'" in subprocess.run(["./example", "3", "4"], cwd=folder, capture_output=True).stderr.decode()
    )


@pytest.mark.parametrize("target", ["cpu", "opencl", "cuda:sm_90"])
def test_no_name_reaches_a_kernel(target):
    if target.startswith("cuda"):
        pytest.importorskip("cuda.bindings")
    model = onnx_model("(float[QQn,9] QQx) => (float[QQn,9] QQy) { [QQnode] QQy = Add(QQx, QQw) }", QQw=np.ones(9, "f"))
    sources = [kernel.source for kernel in einfuse.compile(model, target=target).kernels]
    assert sources and "QQ" not in "".join(sources)


@pytest.mark.parametrize(
    ("graph", "options", "message"),
    [
        ("(float[2,3] x, int64[1] s) => (float[?,?] y) { y = ReduceSum(x, s) }", [], "decide its shapes"),
        ("(float[n] x) => (float[n] y) { y = Neg(x) }", ["--target", "opencl"], "for a CPU"),
        ("(float[n] x) => (float[n] y) { y = Neg(x) }", ["--name", "../a;b"], "must be a letter"),
    ],
)
def test_what_cannot_be_exported_is_refused(graph, options, message, tmp_path):
    with pytest.raises(einfuse.Error, match=message):
        command(onnx_model(graph), tmp_path / "out", *options)
    assert not (tmp_path / "out").exists()


HOSTED = {
    "lstm": onnx_model(
        "(float[t,1,5] x) => (float[?,?,?,?] y) { y = LSTM<hidden_size=4>(x, w, r) }",
        w=RNG.standard_normal((1, 16, 5), np.float32),
        r=RNG.standard_normal((1, 16, 4), np.float32),
    ),
    "random": onnx_model(
        """(float[t,1,5] x) => (int64[3,?] y, float[t,1,5] z) {
        noise = RandomNormalLike(x) more = Less(noise, x) y = NonZero(more) z = RandomUniformLike(x) }"""
    ),
}


@needs("cc")
@pytest.mark.parametrize("name", HOSTED)
def test_loops_random_numbers_and_sizes_from_data_give_the_bits_that_python_gives(name, tmp_path):
    """It is a saved module that is exported."""
    einfuse.compile(HOSTED[name], threads=2).save(path := tmp_path / "model.efm")
    assert CliRunner().invoke(app, ["export", str(path), "--output", str(tmp_path)]).exit_code == 0
    build_example(tmp_path, "cc", "model.o")
    module = einfuse.load(path)
    for length in (1, 40):
        feeds, seed = {"x": RNG.standard_normal((length, 1, 5), np.float32)}, random.Random(length).getrandbits(64)
        random.seed(length)
        expected = module.run(feeds)
        assert_same(run_example(tmp_path, module._compiled().program, feeds, expected, seed=seed), expected)


@needs("cc")
def test_state_grows_in_place_from_c_and_a_run_can_be_cancelled(tmp_path):
    model = onnx_model(
        """(float[2,1] x, float[2,p] k, int64 trips) => (float[2,?] k2) {
        y = Loop(trips, , x) <body = step (int64 i, bool c, float[2,1] s) => (bool d, float[2,1] t) {
            d = Identity(c) t = Neg(s) }>
        k2 = Concat<axis=1>(k, y) }"""
    )
    command(model, folder := tmp_path / "out", "--state", "k=k2")
    view, trips, addresses = (ctypes.c_int64 * 8)(), np.array(1), set()  # data, rank, shape[3], strides[3]
    with Library(folder) as library:

        def run(token):
            x = np.float32([token, 2 * token])
            inputs = (ctypes.c_void_p * 3)(x.ctypes.data, view[0], trips.ctypes.data)
            library.check(library.c.model_run(library.session, (ctypes.c_int64 * 1)(token), inputs, None))
            library.check(library.c.model_result(library.session, 0, view))
            addresses.add(view[0])

        for token in range(60):
            run(token)
        assert len(addresses) == 1
        trips[...] = 2**46
        with ThreadPoolExecutor(1) as executor:
            endless = executor.submit(run, 60)
            while not wait([endless], 0.01).done:
                library.c.model_cancel(library.session)
        assert "cancelled" in str(endless.exception())
        trips[...] = 1
        run(60)
        memory = ctypes.string_at(view[0], 2 * view[5])
    found = np.ndarray(view[2:4], np.float32, memory, strides=view[5:7])
    np.testing.assert_array_equal(found, -np.outer([1, 2], range(61)))
