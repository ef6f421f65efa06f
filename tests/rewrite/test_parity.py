"""A strided transposed convolution multiplies no stuffed zeros, however it is written. PyTorch is the judge."""

import numpy as np
import pytest
from support import assert_close, guarded_runs

import einfuse
from einfuse import ops
from einfuse._api.sources import open_source
from einfuse._build.passes import rewrite
from einfuse._build.settings import Settings
from einfuse._target.cpu import AVX2
from einfuse._tensor.ir import Stage
from einfuse._tensor.patterns import points

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("in_two_statements", [False, True])
@pytest.mark.parametrize(
    ("stride", "taps", "dilation", "pad"), [(2, 4, 1, 1), (2, 3, 1, 0), (3, 2, 1, 0), (4, 7, 3, 2)]
)
def test_transposed_convolutions_are_split(stride, taps, dilation, pad, in_two_statements):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((5, 9), np.float32), rng.standard_normal((5, 18, taps), np.float32)
    wanted = torch.conv_transpose1d(*map(torch.from_numpy, (x, w)), None, stride, pad, dilation=dilation).numpy()
    length, reach = wanted.shape[1], (taps - 1) * dilation
    at = f"(J - {reach - pad})" if in_two_statements else f"(H + {pad} - R * {dilation})"
    stuffed = f"x[C, {at} // {stride}].when([{at} >= 0, {at} < {9 * stride}, {at} % {stride} == 0], 0.0)"
    text = f"y[F, H] +=! {stuffed} * w[C, F, R] where H in {length}"
    if in_two_statements:
        text = f"z[C, J] = {stuffed} where J in {length + reach};"
        text += f"y[F, H] +=! z[C, H + {reach} - R * {dilation}] * w[C, F, R] where H in {length}"
    y = ops.einstein(text, x=ops.input("x", x.shape), w=ops.input("w", w.shape))
    program = rewrite(open_source(y).load({}, {}), Settings(AVX2, 1))
    terms = sum(points(x).hi for x in program.tensors if isinstance(x, Stage) and x.reducer)
    assert terms <= w.size * -(-length // stride)
    for actual in guarded_runs(einfuse.compile(y).run, {"x": x, "w": w}):
        assert_close({"y": next(iter(actual.values()))}, {"y": wanted})
