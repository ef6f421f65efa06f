"""Ansor's logs replay: those for a CPU to the right values, those for a GPU to legal loop nests."""

import json

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support import SHARED, assert_close

import einfuse

LOGS = SHARED / "cases" / "ansor"
needs_logs = pytest.mark.skipif(not LOGS.exists(), reason="the real logs are not in this clone")


def case(statements, expected, **shapes):
    inputs = {name: {"dtype": "float32", "shape": list(shape)} for name, shape in shapes.items()}
    return f"- einstein_v2({statements!r}, input_dict={inputs})", shapes, expected


def matmul(n, k, m, add=False):
    if not add:
        return case("out[I, J] +=! a[I, K] * b[K, J]", lambda a, b: a @ b, a=(n, k), b=(k, m))
    text = "matmul[I, J] +=! a[I, K] * b[K, J]; out[I, J] = matmul[I, J] + c[I, J]"
    return case(text, lambda a, b, c: a @ b + c, a=(n, k), b=(k, m), c=(n, m))


def softmax():
    text = "m[I] >=! x[I, K]; e[I, J] = (x[I, J] - m[I]).call(`exp`); s[I] +=! e[I, K]; out[I, J] = e[I, J] / s[I]"
    return case(text, lambda x: np.exp(x) / np.exp(x).sum(), x=(1, 1000))


def pool(channels):
    text = "s[N, Y, X, C] +=! x[N, Y * 7 + RY, X * 7 + RX, C] where Y in 1, X in 1, RY in 7, RX in 7;"
    text += "out[N, Y, X, C] = s[N, Y, X, C] / 49.0"
    return case(text, lambda x: x.mean((1, 2), keepdims=True), x=(1, 7, 7, channels))


def padding(name, at, pad, size):
    inside = f"Y >= {pad}, Y < {size + pad}, X >= {pad}, X < {size + pad}"
    read = f"data[{at.replace('Y', f'Y - {pad}').replace('X', f'X - {pad}')}].when([{inside}], 0.0)"
    return f"{name}[{at}] = {read} where Y in {size + 2 * pad}, X in {size + 2 * pad}"


def conv(size, channels, window, features, stride=1, tail=""):
    pad, at = window // 2, "[N, Y, X, F]"
    side = (size + 2 * pad - window) // stride + 1
    read = f"pad[N, Y * {stride} + RY, X * {stride} + RX, RC] * kernel[RY, RX, RC, F]"
    statements = [padding("pad", "N, Y, X, C", pad, size), f"conv{at} +=! {read} where Y in {side}, X in {side}"]
    shapes, last = {"data": (1, size, size, channels), "kernel": (window, window, channels, features)}, "conv"
    if "res" in tail:
        statements.append(f"add{at} = conv{at} + res{at}")
        shapes["res"], last = (1, side, side, features), "add"
    if "relu" in tail:
        statements += [f"add2{at} = {last}{at} + bias[0, 0, 0, F]", f"out{at} = add2{at}.call(`max`, [0.0])"]
        shapes["bias"] = (1, 1, 1, features)

    def expected(data, kernel, res=0, bias=None):
        padded = np.pad(data, [(0, 0), (pad, pad), (pad, pad), (0, 0)])
        windows = sliding_window_view(padded, (window, window), (1, 2))[:, ::stride, ::stride]
        total = np.tensordot(windows, kernel, ([4, 5, 3], [0, 1, 2])) + res
        return total if bias is None else np.maximum(total + bias, 0)

    return case("; ".join(statements), expected, **shapes)


def conv_layer():
    text = padding("pad", "N, C, Y, X", 1, 7)
    text += "; conv[N, F, Y, X] +=! pad[N, RC, Y + RY, X + RX] * kernel[F, RC, RY, RX] where Y in 7, X in 7"
    text += (
        "; add[N, F, Y, X] = conv[N, F, Y, X] + bias[0, F, 0, 0]; out[N, F, Y, X] = add[N, F, Y, X].call(`max`, [0.0])"
    )
    return case(text, None, data=(1, 512, 7, 7), kernel=(512, 512, 3, 3), bias=(1, 512, 1, 1))


DENSE = "mm[I, J] +=! x[I, K] * w[J, K]; out[I, J] = mm[I, J] + b[I, J]"
CPU = {
    "cpu_matmul_add": [matmul(n, n, n, add=True) for n in (128, 1024, 1024)],
    "cpu_resnet50": [
        *(softmax(), pool(2048), conv(14, 1024, 1, 512, 2, "relu"), conv(14, 256, 1, 1024, 1, "res relu")),
        *(conv(28, 512, 1, 256, 2, "relu"), conv(56, 64, 1, 64, 1, "relu"), conv(224, 3, 7, 64, 2, "relu")),
        *(conv(7, 512, 1, 2048, 1, "res"), conv(56, 64, 3, 64, 1, "relu"), conv(28, 512, 1, 1024, 2)),
        *(conv(7, 512, 3, 512, 1, "relu"), conv(56, 64, 1, 256)),
    ],
}
GPU = {
    "cuda_conv2d_layer": [conv_layer()],
    "cuda_resnet18": [
        *(
            conv(56, 64, 1, 64),
            conv(56, 64, 3, 128, 2, "relu"),
            case(DENSE, None, x=(1, 512), w=(1000, 512), b=(1, 1000)),
        ),
        *(pool(512), conv(14, 256, 1, 512, 2), conv(224, 3, 7, 64, 2, "relu"), softmax()),
    ],
    "cuda_nnfusion_ops": [
        *(matmul(128, 2048, 1000), matmul(65536, 2, 1024), case("out[I] +=! x[I, K]", None, x=(65536, 1024))),
        *[case("out[N, C] +=! x[N, C, H, W]", None, x=(128, 2048, 7, 7))] * 2,
        case("out[N, C, H, W] = x[N, C, H, W].call(`max`, [0.0])", None, x=(128, 512, 7, 7)),
    ],
}


def lines_of(logs):
    return pytest.mark.parametrize(("log", "place"), [(log, at) for log in logs for at in range(len(logs[log]))])


def line_of(log, place):
    lines = (LOGS / f"{log}.json").read_text().splitlines()
    assert len(lines) == len((CPU | GPU)[log])
    return lines[place]


def record(*steps):
    return json.dumps({"i": [["[]", "llvm"], [[], steps]], "r": [[1.0], 0, 1.0, 0], "v": "v0.6"})


def assert_computes(schedule, shapes, expected):
    rng = np.random.default_rng(0)
    feeds = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    (actual,) = einfuse.compile(schedule).run(feeds).values()
    assert_close({"out": actual}, {"out": expected(**feeds)})


def assert_round_trips(schedule, program):
    scope = {"einfuse": einfuse, "program": program}
    exec(schedule.to_python(), scope)
    assert scope["schedule"]._nest.text({}) == schedule._nest.text({})
    assert einfuse.Schedule.from_record(program, schedule.to_record()).to_python() == schedule.to_python()


@needs_logs
@lines_of(CPU)
def test_a_record_for_a_cpu_computes_the_right_values(log, place):
    program, shapes, expected = CPU[log][place]
    schedule = einfuse.Schedule.from_ansor(program, line_of(log, place))
    assert "parallel" in str(schedule)
    assert_computes(schedule, shapes, expected)


@needs_logs
@lines_of(GPU)
def test_a_record_for_a_gpu_replays_and_is_refused_on_a_cpu(log, place):
    program, _, _ = GPU[log][place]
    schedule = einfuse.Schedule.from_ansor(program, line_of(log, place))
    assert "blockIdx.x" in str(schedule) and "threadIdx.x" in str(schedule)
    assert_round_trips(schedule, program)
    with pytest.raises(einfuse.Error, match=r"is bound to .*which a CPU does not have"):
        einfuse.compile(schedule)


def test_the_loops_are_those_that_ansor_would_run():
    program, shapes, expected = matmul(48, 20, 64, add=True)
    line = record(
        *(["SP", 2, 0, 48, [2, 4], 1], ["SP", 2, 3, 0, [2, 8], 1], ["SP", 2, 6, 20, [5], 1]),
        *(["RE", 2, [0, 3, 6, 1, 4, 7, 2, 5]], ["FSP", 4, 0, 0, 1], ["FSP", 4, 2, 1, 1], ["RE", 4, [0, 2, 1, 3]]),
        *(["CA", 2, 4, 1], ["CHR", 1, "local", [2]], ["CA", 2, 3, 2], ["SA", 2, 0, 32, 3], ["FU", 5, [0, 1]]),
        *(["AN", 5, 0, 3], ["AN", 3, 7, 2], ["PR", 3, 0, "auto_unroll_max_step$4"]),
    )
    schedule = einfuse.Schedule.from_ansor(program, line)
    assert [text.strip() for text in str(schedule).splitlines()] == [
        *("parallel out.i0o_i1o in 24", "for matmul.i0o in 1", "for matmul.i1o in 1", "for matmul.k0o in 4"),
        *("for b_local.i0 in 5", "for b_local.i1 in 16", "b_local = ..."),
        *("for matmul.i0io in 2", "for matmul.i1io in 2", "for matmul.k0i in 5", "for matmul.i0ii in 4"),
        *("vectorize matmul.i1ii in 8", "matmul += ...", "for out.i0i in 8", "for out.i1i in 16", "out = ..."),
    ]
    assert "unroll matmul.i0ii" in einfuse.compile(schedule).kernels[0].schedule
    assert_computes(schedule, shapes, expected)
    assert_round_trips(schedule, program)


@pytest.mark.parametrize(
    "steps",
    [
        [["FU", 1, [4, 5]], ["SP", 1, 4, 49, [5], 1], ["RF", 1, 4, 4], ["CA", 2, 3, 3]],
        [["FU", 1, [4, 5]], ["SP", 1, 4, 49, [7], 1], ["RF", 1, 5, 4], ["RE", 1, [0, 1, 2, 3, 5, 4]], ["AN", 1, 5, 2]],
        [["SP", 1, 3, 300, [7, 4], 0], ["SA", 1, 2, 64, 1], ["FU", 2, [0, 1, 2, 3]], ["AN", 2, 0, 2]],
        [["SP", 2, 3, 300, [9], 1], ["CA", 1, 2, 3], ["FU", 1, [2, 3]], ["RE", 1, [0, 1, 3, 4, 2]], ["AN", 1, 4, 2]],
        [["CHW", 1, "local"], ["CA", 1, 2, 3], ["CR", 1], ["CI", 2], ["FU", 3, [1]]],
    ],
)
def test_steps_that_the_real_logs_lack(steps):
    program, shapes, expected = pool(300)
    assert_computes(einfuse.Schedule.from_ansor(program, "\ufeff" + record(*steps) + "\r\n"), shapes, expected)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("", "one line of JSON"),
        ('{"r": []}', "not an Ansor record"),
        (record(["SP", 9, 0, 8, [2], 1]), "step 0 .* there is no stage 9"),
        (record(["CI", 2], ["CR", 0]), "step 0 .* cannot be inlined"),
        (record(["CR", 2], ["AN", 2, -1, 3]), "step 1 .* none has the number -1"),
        (record(["AN", 2, 0, 11]), "cannot be replayed"),
        (record(["SP", 2, 0, 8, [None], 1]), "malformed"),
        (record(["FSP", 2, 0, 0, 1]), "not an earlier split"),
        (record(["PR", 2, 0, "debug_skip_region"]), "the only pragma"),
        (record(["RF", 2, 2, 0]), "must follow the split"),
    ],
)
def test_a_bad_record_is_refused_with_the_place(line, reason):
    with pytest.raises(einfuse.Error, match=reason):
        einfuse.Schedule.from_ansor(matmul(8, 8, 8)[0], line)
