"""`numpy.fft`."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from einfuse._base.errors import ProgramError
from einfuse._frontends.python.dispatch import Value, implements, xp
from einfuse._frontends.python.operands import apply, cast, from_parts, inexact, is_complex, parts_of, tensor_of
from einfuse._frontends.python.sizes import symbolic
from einfuse._frontends.python.tensor import Tensor
from einfuse._frontends.python.vocabulary.indexing import positions, where
from einfuse._frontends.python.vocabulary.joins import roll, stack
from einfuse._frontends.python.vocabulary.reductions import axes_in
from einfuse._ops.fourier import dft

_POWERS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}  # of the length, by which a forward transform divides


def _transform(a: Value, n: Value, axis: int, norm: str | None, is_inverse: bool, is_real: bool) -> Tensor:
    x = inexact(a)
    x = cast(x, np.dtype(np.float32)) if x.itemsize == 2 else x
    axis = normalize_axis_index(axis, x.ndim)
    if is_real and not is_inverse and is_complex(x):
        raise ProgramError("a real transform takes real numbers")
    if n is None:
        n = 2 * (x.shape[axis] - 1) if is_real and is_inverse else x.shape[axis]
    pairs = apply(dft, stack(parts_of(x), -1), axis, symbolic(n), is_inverse, is_real)
    if power := _POWERS[norm]:
        pairs = pairs * tensor_of(n, pairs.dtype) ** (power if is_inverse else -power)
    result = from_parts(*(pairs[..., part] for part in range(1 if is_real and is_inverse else 2)))
    result._is_dense = x._is_dense
    return result


def _along_one(is_inverse: bool, is_real: bool) -> Callable[..., Tensor]:
    return lambda a, n=None, axis=-1, norm=None: _transform(a, n, axis, norm, is_inverse, is_real)


def _along_several(is_inverse: bool, is_real: bool, default: Sequence[int] | None) -> Callable[..., Tensor]:
    def transform(a: Value, s: Value = None, axes: Value = default, norm: str | None = None) -> Tensor:
        x = tensor_of(a)
        axes = range(-(x.ndim if s is None else len(s)), 0) if axes is None else axes
        lengths = (
            [None] * len(axes) if s is None else [x.shape[at] if n == -1 else n for n, at in zip(s, axes, strict=True)]
        )
        steps = [
            (n, axis, is_real and place == len(axes) - 1)
            for place, (n, axis) in enumerate(zip(lengths, axes, strict=True))
        ]
        for n, axis, is_half in steps if is_real and is_inverse else steps[::-1]:
            x = _transform(x, n, axis, norm, is_inverse, is_half)
        return x

    return transform


for _prefix in ("", "i", "r", "ir"):
    _kind = "i" in _prefix, "r" in _prefix
    implements(getattr(np.fft, f"{_prefix}fft"))(_along_one(*_kind))
    implements(getattr(np.fft, f"{_prefix}fft2"))(_along_several(*_kind, (-2, -1)))
    implements(getattr(np.fft, f"{_prefix}fftn"))(_along_several(*_kind, None))


def _shift(sign: int) -> Callable[..., Tensor]:
    def shift(x: Value, axes: Value = None) -> Tensor:
        tensor = tensor_of(x)
        for axis in axes_in(tensor, axes):
            tensor = roll(tensor, sign * (tensor.shape[axis] // 2), axis)
        return tensor

    return shift


implements(np.fft.fftshift)(_shift(1))
implements(np.fft.ifftshift)(_shift(-1))
implements(np.fft.rfftfreq)(lambda n, d=1.0: positions(n // 2 + 1) * (1.0 / (n * d)))


@implements(np.fft.fftfreq)
def _frequencies(n: Value, d: Value = 1.0) -> Value:
    places = positions(n)
    return xp.multiply(where(places < (n + 1) // 2, places, places - n), 1.0 / (n * d))
