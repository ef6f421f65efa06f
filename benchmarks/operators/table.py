"""Each operator as a statement, and in PyTorch. All operands are inputs, unless the weights are said to be constant."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from einfuse import ops
from einfuse._base.dtypes import Array


@dataclass(frozen=True)
class Operator:
    kind: Literal["convolution", "transposed", "capsule", "norm"]
    shapes: tuple[tuple[int, ...], ...]
    stride: int = 1
    pad: int = 0
    dilation: int = 1
    groups: int = 1
    has_constant_weights: bool = False

    @functools.cached_property
    def arrays(self) -> list[Array]:
        return [np.random.default_rng(shape).standard_normal(shape, np.float32) for shape in self.shapes]

    @property
    def places(self) -> list[int]:
        """The extents of a convolution's result along its windows."""
        pairs = zip(self.shapes[0][2:], self.shapes[1][2:], strict=True)
        if self.kind == "transposed":
            return [(n - 1) * self.stride - 2 * self.pad + k for n, k in pairs]
        return [(n + 2 * self.pad - self.dilation * (k - 1) - 1) // self.stride + 1 for n, k in pairs]

    @property
    def text(self) -> str:
        if self.kind == "norm":
            return "s[B] +=! x[B, I, J] * x[B, I, J]; y[B] = s[B].call(`sqrt`)"
        if self.kind == "capsule":
            inside = "H + R >= 1, H + R <= x.val(1), W + S >= 1, W + S <= x.val(2)"
            term = f"x[N, H + R - 1, W + S - 1, I, K, C].when([{inside}], 0.0) * w[R, S, K, J, C, F]"
            return f"y[N, H, W, I, J, F] +=! {term} where H in x.val(1), W in x.val(2)"
        axes, sizes = list(zip("HW", "RS", strict=True))[-len(self.places) :], self.shapes[0][2:]
        if self.kind == "transposed":
            spread = [f"({p} + {self.pad} - {t})" for p, t in axes]
            tests = [
                f"{a} >= 0, {a} < {n * self.stride}, {a} % {self.stride} == 0"
                for a, n in zip(spread, sizes, strict=True)
            ]
            at, channel, weights = [f"{a} // {self.stride}" for a in spread], "C", "C, F"
        else:
            at = [f"{p} * {self.stride} + {t} * {self.dilation} - {self.pad}" for p, t in axes]
            tests, (features, channels, *_) = (
                [f"{a} >= 0, {a} < {n}" for a, n in zip(at, sizes, strict=True)],
                self.shapes[1],
            )
            channel, weights = f"F // {features // self.groups} * {channels} + C" if self.groups > 1 else "C", "F, C"
        places, taps = (", ".join(names) for names in zip(*axes, strict=True))
        where = ", ".join(f"{p} in {n}" for (p, _), n in zip(axes, self.places, strict=True))
        read = f"x[N, {channel}, {', '.join(at)}].when([{', '.join(tests)}], 0.0)"
        return f"y[N, F, {places}] +=! {read} * w[{weights}, {taps}] where {where}"

    def program(self) -> ops.Tensor:
        operands: dict[str, Any] = {
            name: ops.input(name, shape) for name, shape in zip("xw", self.shapes, strict=False)
        }
        return ops.einstein(self.text, **operands | ({"w": self.arrays[1]} if self.has_constant_weights else {}))

    def in_torch(self, threads: int) -> Callable[[], Any]:
        import torch
        from torch.nn import functional

        torch.set_num_threads(threads)
        x, w = torch.from_numpy(self.arrays[0]), torch.from_numpy(self.arrays[-1])
        if self.kind == "norm":
            return lambda: torch.linalg.matrix_norm(x)
        if self.kind == "capsule":
            padding = (0, 0) * 3 + (1, 1) * 2
            return lambda: torch.einsum(
                "nhwikcrs,rskjcf->nhwijf", functional.pad(x, padding).unfold(1, 3, 1).unfold(2, 3, 1), w
            )
        if self.kind == "transposed":
            return lambda: functional.conv_transpose2d(x, w, None, self.stride, self.pad)
        convolve = functional.conv1d if x.ndim == 3 else functional.conv2d
        return lambda: convolve(x, w, None, self.stride, self.pad, self.dilation, self.groups)


OPERATORS = {
    "c1d": Operator("convolution", ((16, 128, 256), (256, 128, 3)), stride=2, pad=1),
    "c2d": Operator("convolution", ((1, 64, 56, 56), (64, 64, 3, 3)), pad=1),
    "c2d_const": Operator("convolution", ((1, 64, 56, 56), (64, 64, 3, 3)), pad=1, has_constant_weights=True),
    "c2d_stem": Operator("convolution", ((4, 3, 224, 224), (64, 3, 7, 7)), stride=2, pad=3),
    "grp": Operator("convolution", ((4, 128, 28, 28), (128, 32, 3, 3)), pad=1, groups=4),
    "dil": Operator("convolution", ((1, 64, 56, 56), (64, 64, 3, 3)), pad=2, dilation=2),
    "dep": Operator("convolution", ((4, 128, 56, 56), (128, 1, 3, 3)), pad=1, groups=128),
    "t2d": Operator("transposed", ((4, 128, 16, 16), (128, 64, 4, 4)), stride=2, pad=1),
    "cap": Operator("capsule", ((1, 16, 16, 4, 4, 32), (3, 3, 4, 4, 32, 32))),
    "nrm": Operator("norm", ((1, 2048, 2048),)),
}
