"""The computations of the real Ansor logs in ../shared."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from support import SHARED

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
