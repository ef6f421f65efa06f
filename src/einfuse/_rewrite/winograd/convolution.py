"""The contractions that Winograd's algorithm applies to, and their tiles."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from einfuse._base.dtypes import Array, DType
from einfuse._expr import build
from einfuse._expr.index import ZERO, Axis, Index, ceil_div
from einfuse._expr.scalar import Expr, Read
from einfuse._rewrite.affine import inlined
from einfuse._rewrite.integers import integer_product
from einfuse._rewrite.winograd.exact import Exact
from einfuse._rewrite.winograd.toom_cook import MOST_POINTS
from einfuse._tensor.contraction import contraction_of, is_constant
from einfuse._tensor.interpreter import evaluate
from einfuse._tensor.ir import Constant, Stage, make_axes, tensor_of
from einfuse._tensor.patterns import has_conditions
from einfuse._tensor.provenance import derived


@dataclass(frozen=True)
class Slide:
    """The image's subscript number `place` is `axis + tap * dilation`."""

    place: int
    axis: Axis
    tap: Axis
    dilation: int

    def points(self, size: int) -> int:
        return size + self.tap.extent.hi - 1

    def tiles(self, size: int) -> Index:
        """In each of the `dilation` interleaved phases."""
        return ceil_div(self.axis.extent, size * self.dilation)


@dataclass(frozen=True)
class Convolution:
    """`sum(image * weight)`. `features` are the output axes of the weights, and `channels` the other terms' axes."""

    stage: Stage
    image: Read
    weight: Expr
    slides: tuple[Slide, ...]
    channels: tuple[Axis, ...]
    features: tuple[Axis, ...]
    batch: tuple[Axis, ...]

    @property
    def taps(self) -> tuple[Axis, ...]:
        return tuple(slide.tap for slide in self.slides)

    @property
    def other_taps(self) -> list[Axis]:
        """The channels that slide along an axis which is not transformed."""
        moved = {var for index in self.image.indices if not index.vars.isdisjoint(self.batch) for var in index.vars}
        return [axis for axis in self.channels if axis in moved]

    @cached_property
    def constant(self) -> Constant:
        """The weights, over the taps, the channels and the features."""
        stage = Stage("weights", self.taps + self.channels + self.features, self.weight)
        return derived(Constant(f"{self.stage.name}_taps", evaluate(stage, {}, {})), stage)

    @cached_property
    def weights(self) -> Array:
        """By tap, channel and filter, in memory too: NumPy reduces a transposed view several times more slowly."""
        groups = self.taps, self.channels, self.features
        shape = [prod(axis.extent.hi for axis in axes) for axes in groups]
        return np.ascontiguousarray(self.constant.array).reshape(shape)

    def exact(self, size: int) -> Exact | None:
        return Exact(size, [tap.extent.hi for tap in self.taps]) if self.stage.dtype.is_integer else None

    def at_pixel(self, position: Sequence[Index], pixel: Sequence[Index]) -> Expr:
        """The image there, with zeros past its end. A stage that already pads or centres it is absorbed."""
        moved = dict(zip((slide.place for slide in self.slides), pixel, strict=True))
        value = Read(source := tensor_of(self.image), tuple(moved.get(at, x) for at, x in enumerate(position)))
        is_absorbed = (
            isinstance(source, Stage)
            and not source.reducer
            and (source.dtype.is_integer or has_conditions(source.body))
        )
        ends = (slide.axis.extent + (slide.tap.extent - 1) * slide.dilation for slide in self.slides)
        return build.when(build.all_of(map(build.less, pixel, ends)), inlined(value) if is_absorbed else value, 0)


class Tiling:
    """The axes of a convolution's tiles of `size`: an output is at `(tile * size + inner) * dilation + phase`."""

    def __init__(self, slides: Sequence[Slide], size: int) -> None:
        self.slides, self.size = slides, size
        self.points = make_axes((slide.points(size) for slide in slides), "a")
        self.tiles = make_axes((slide.tiles(size) for slide in slides), "t")
        self.phases = make_axes((slide.dilation for slide in slides), "p")
        self.inner = make_axes([size] * len(slides), "j")
        self.pixels = make_axes(((x.tiles(size) * size + x.tap.extent - 1) * x.dilation for x in slides), "x")
        self.grid = [axis for pair in zip(self.tiles, self.phases, strict=True) for axis in pair]
        self.digits = [axis for triple in zip(self.tiles, self.inner, self.phases, strict=True) for axis in triple]

    def pixel(self, offsets: Sequence[Index | int]) -> list[Index]:
        """So many steps from the tile's corner."""
        steps = zip(self.slides, self.tiles, self.phases, offsets, strict=True)
        return [(tile.index * self.size + n) * slide.dilation + phase.index for slide, tile, phase, n in steps]

    def output_digits(self) -> list[Index]:
        moved = ((slide.axis.index, slide.dilation) for slide in self.slides)
        return [x for y, step in moved for x in (y // (self.size * step), y // step % self.size, y % step)]


def convolution_of(stage: Stage, has_int16_dot: bool) -> Convolution | None:
    """Up to two axes are transformed. Bytes are centred into int16, which leaves room for their transforms."""
    if not ((found := contraction_of(stage)) and found.windows):
        return None
    weight: Expr
    if stage.dtype is DType.FLOAT32 and found.operands == found.factors and any(map(is_constant, found.operands)):
        image, weight = sorted(found.operands, key=is_constant)
    elif stage.dtype is DType.INT32 and has_int16_dot and (product := integer_product(stage)):
        x, w = product.stream, product.weights
        weight = w.at(w.affine.centered)
        if not all(y.affine.value.dtype.bits == 8 for y in (x, w)) or not all(
            y.constant for y in Stage("", (), weight).operands
        ):
            return None
        image = Read(Stage(f"{stage.name}_centered", x.axes, x.affine.centered), x.position)
    else:
        return None
    slides = [
        Slide(place, axis, tap, dilation)
        for place, index in enumerate(image.indices)
        for axis in stage.axes
        for tap in stage.reduce_axes
        if (dilation := (index.stride(tap) or ZERO).value or 0) > 0 and index is axis.index + tap.index * dilation
        if all(sum(var in other.vars for other in image.indices) == 1 for var in (axis, tap))
        if 1 < tap.extent.hi < MOST_POINTS
    ][-2:]
    moving = {axis for slide in slides for axis in (slide.axis, slide.tap)}
    features = tuple(axis for axis in stage.axes if axis in weight.vars)
    channels = tuple(axis for axis in stage.reduce_axes if axis not in moving)
    batch = tuple(axis for axis in stage.axes if axis not in moving and axis not in features)
    is_plain = not any(index.lookups for index in image.indices) and image.vars.isdisjoint(features)
    is_static = all(isinstance(var, Axis) and var.extent.value for var in weight.vars | {*stage.reduce_axes})
    if slides and is_plain and is_static and channels and features:
        return Convolution(stage, image, weight, tuple(slides), channels, features, batch)
    return None
