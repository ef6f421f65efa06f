"""Random tensor programs whose values are all small integers, so that any order of evaluation gives the same bits."""

import math
import random

import numpy as np

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.build import apply, cast
from einfuse._expr.index import ZERO, Size, as_index, ceil_div, product
from einfuse._tensor.ir import Constant, Input, Output, Program, Reducer, Scatter, compute, make_axes, reduce

EXTENTS = (1, 2, 3, 3, 4, 5, 5, 7, 7, 8, 13, 16, 17, 24, 31, 37, 67)
SIZES = (0, 1, 2, 3, 5, 8, 16, 19, 37)
TYPES = (*[DType.FLOAT32] * 8, DType.FLOAT64, DType.FLOAT16, DType.INT32, DType.INT64, DType.INT8, DType.UINT16)
_SMALL, _MOST_POINTS = 16, 200_000


def largest(extents):
    return product(extents).evaluate(lambda _: max(SIZES))


class RandomProgram:
    """Odd seeds have symbolic extents. `bounds` holds the largest magnitude that each tensor can have."""

    def __init__(self, seed, most_stages=5):
        self.rng, self.data = random.Random(seed), np.random.default_rng(seed)
        self.symbols = [Size("n").index, Size("m").index] * (seed % 2)
        self.inputs, self.bounds, self.limits, self.count = [], {}, {}, 0
        rank = self.rng.choice([1, 2, 2, 2, 3, 3])
        self.values = [self.leaf([self.extent() for _ in range(rank)], self.rng.choice(TYPES), fed=True)]
        makers = [self.elementwise, self.reduction, self.contraction, self.window, self.normalised] * 2
        makers += [self.concat, self.transpose, self.strided, self.gather, self.reshape, self.convert, self.scatter]
        wanted = self.rng.randint(1, most_stages)
        while len(self.values) <= wanted:
            source = self.values[-1] if self.rng.random() < 0.75 else self.rng.choice(self.values)
            made = (self.rng.choice(makers) if source.rank else self.elementwise)(source)
            if made is not None and largest(made.shape) <= _MOST_POINTS * 2:
                self.values.append(made)
        results = [value for value in self.values[1:-1] if self.rng.random() < 0.3] + self.values[-1:]
        outputs = tuple(Output(f"y{place}", result.shape, result) for place, result in enumerate(results))
        if self.symbols:
            self.leaf(self.symbols, DType.INT8, fed=True)  # no other feed need carry the sizes
        self.program = Program(tuple(self.inputs), outputs)

    def trials(self):
        """Feeds: one set for static shapes, and for symbolic ones several, among them unit and empty sizes."""
        pairs = [(37, 19), (1, 1), (0, 3), (5, 0), *(self.rng.choices(SIZES, k=2) for _ in range(3))]
        for n, m in pairs if self.symbols else pairs[:1]:
            sizes = {Size("n"): n, Size("m"): m}
            yield {
                feed.name: self.array([x.evaluate(sizes.get) for x in feed.shape], feed.dtype, self.limits.get(feed))
                for feed in self.inputs
            }

    def array(self, shape, dtype, limit=None):
        low, high = (0, limit) if limit else (0 if dtype.numpy.kind == "u" else -3, 4)
        return np.asarray(self.data.integers(low, high, shape), dtype.numpy)

    def name(self):
        self.count += 1
        return f"t{self.count}"

    def extent(self):
        if self.symbols and self.rng.random() < 0.45:
            return self.rng.choice(self.symbols)
        return as_index(0 if self.rng.random() < 0.02 else self.rng.choice(EXTENTS))

    def leaf(self, shape, dtype, fed=False):
        if not fed and all(x.value is not None for x in shape) and self.rng.random() < 0.5:
            made = Constant(self.name(), self.array([x.value for x in shape], dtype))
        else:
            made = Input(self.name(), shape, dtype)
            self.inputs.append(made)
        self.bounds[made] = 3
        return made

    def fresh(self, indices, dtype):
        """A read of a new tensor along these axes. One whose extent no feed can have wraps around a short axis."""
        plain = [i.atom.extent.value is not None or isinstance(i.atom.extent.atom, Size) for i in indices]
        shape = [i.atom.extent if ok else as_index(5) for i, ok in zip(indices, plain, strict=True)]
        return self.leaf(shape, dtype)[[i if ok else i % 5 for i, ok in zip(indices, plain, strict=True)]]

    def small(self, tensor, indices):
        """An element, folded into a range in which products and long sums are exact."""
        value, bound = tensor[indices], self.bounds[tensor]
        if bound <= _SMALL or not tensor.dtype.is_float:
            return value
        if bound > 60_000:
            value = apply("min", apply("max", value, -60_000), 60_000)
        return cast(apply("sub", apply("and", cast(value, DType.INT32), 15), 7), tensor.dtype)

    def define(self, shape, body, bound=_SMALL):
        made = compute(self.name(), shape, body)
        self.bounds[made] = bound
        return made

    def reduced(self, shape, over, body, reducer=None):
        if largest([*shape, *over]) > _MOST_POINTS * 10 or largest(over) > 60_000:
            return None
        reducer = reducer or self.rng.choice([x for x in Reducer if x is not Reducer.SCALED_SUM])

        def term(i, k):
            value = body(i, k)
            if reducer in (Reducer.ALL, Reducer.ANY):
                return apply("ne" if reducer is Reducer.ALL else "eq", value, 3)
            if reducer is Reducer.PRODUCT:
                return build.select(apply("lt", value, 1), build.const(-1, value.dtype), 1)
            return value

        made = reduce(self.name(), shape, over, reducer, term)
        self.bounds[made] = math.inf
        return self.define(shape, lambda i: cast(made[i], DType.FLOAT32)) if made.dtype is DType.BOOL else made

    def mix(self, a, b):
        name = self.rng.choice(["add", "sub", "mul", "max", "min", "select"])
        return build.select(apply("lt", a, b), apply("neg", a), b) if name == "select" else apply(name, a, b)

    def elementwise(self, x):
        twins = [other for other in self.values if other.shape == x.shape and other.dtype is x.dtype]
        shape = list(x.shape) + [self.extent()] * (x.rank < 3 and self.rng.random() < 0.2)

        def body(i):
            if len(shape) == x.rank and self.rng.random() < 0.4:
                return self.mix(self.small(x, i), self.small(self.rng.choice(twins), i))
            some = self.rng.sample(i, self.rng.randint(0, len(i)))
            if some and self.rng.random() < 0.15:
                return self.mix(self.small(x, i[: x.rank]), cast(build.index_value(sum(some) % 7), x.dtype))
            return self.mix(self.small(x, i[: x.rank]), self.fresh(some, x.dtype))

        return self.define(shape, body, _SMALL**2)

    def reduction(self, x, gone=None):
        gone = gone or self.rng.sample(range(x.rank), self.rng.randint(1, min(x.rank, 2)))
        kept = [axis for axis in range(x.rank) if axis not in gone]

        def body(i, k):
            return self.small(x, [(*i, *k)[(kept + gone).index(axis)] for axis in range(x.rank)])

        return self.reduced([x.shape[axis] for axis in kept], [x.shape[axis] for axis in gone], body)

    def normalised(self, x):
        """A reduction that is broadcast back, as in a softmax."""
        axis = self.rng.choice([x.rank - 1, self.rng.randrange(x.rank)])
        total = self.reduction(x, [axis])
        if total is None or total.dtype is not x.dtype:
            return total
        return self.define(x.shape, lambda i: apply("sub", self.small(x, i), self.small(total, _without(i, axis))), 32)

    def contraction(self, x):
        axis, batched = self.rng.randrange(x.rank), x.rank > 2 and self.rng.random() < 0.5
        shape = [*_without(x.shape, axis), *[self.extent()] * (self.rng.random() < 0.9)]

        def body(i, k):
            other = self.fresh([*i[:batched], *self.rng.sample([*k, *i[x.rank - 1 :]], len(i) - x.rank + 2)], x.dtype)
            return apply("mul", self.small(x, [*i[:axis], *k, *i[axis : x.rank - 1]]), other)

        return self.reduced(shape, [x.shape[axis]], body, Reducer.SUM)

    def window(self, x):
        axes = self.rng.sample(range(x.rank), self.rng.randint(1, min(x.rank, 2)))
        stride, dilation = self.rng.choice([1, 1, 2, 3]), self.rng.choice([1, 1, 2])
        taps, pad, fill = self.rng.randint(2, 4), self.rng.randint(0, 3), self.rng.choice([0, 0, 2])
        shape = [ceil_div(n, stride) if axis in axes else n for axis, n in enumerate(x.shape)]

        def body(i, k):
            at = list(i)
            for axis, tap in zip(axes, k, strict=True):
                at[axis] = i[axis] * stride + tap * dilation - pad
            inside = build.all_of(build.within(at[axis], x.shape[axis]) for axis in axes)
            value = build.when(inside, self.small(x, at), fill)
            return apply("mul", value, self.fresh(k, x.dtype)) if self.rng.random() < 0.6 else value

        return self.reduced(shape, [taps] * len(axes), body, self.rng.choice([Reducer.SUM, Reducer.SUM, Reducer.MAX]))

    def concat(self, x):
        axis = self.rng.randrange(x.rank)
        fits = [v for v in self.values if v.dtype is x.dtype and v.rank == x.rank]
        fits = [v for v in fits if _without(v.shape, axis) == _without(x.shape, axis)]
        pieces = [x, *self.rng.choices(fits, k=self.rng.randint(1, 2))]
        total = sum((piece.shape[axis] for piece in pieces), ZERO)

        def body(i):
            end, value = total, None
            for piece in reversed(pieces):
                start = end - piece.shape[axis]
                element = self.small(piece, _with(i, axis, i[axis] - start))
                value = element if value is None else build.when(build.less(i[axis], end), element, value)
                end = start
            return value

        return self.define(_with(x.shape, axis, total), body)

    def transpose(self, x):
        order = self.rng.sample(range(x.rank), x.rank)
        shape = [x.shape[axis] for axis in order]
        return self.define(shape, lambda i: x[[i[order.index(axis)] for axis in range(x.rank)]], self.bounds[x])

    def strided(self, x):
        axis, step = self.rng.randrange(x.rank), self.rng.choice([-5, -2, -1, 2, 3, 4, 5])
        first = x.shape[axis] - 1 if step < 0 else 0
        shape = _with(x.shape, axis, ceil_div(x.shape[axis], abs(step)))
        return self.define(shape, lambda i: x[_with(i, axis, first + i[axis] * step)], self.bounds[x])

    def reshape(self, x):
        if x.rank < 2:
            return None
        shape, width = [*x.shape[:-2], x.shape[-2] * x.shape[-1]], x.shape[-1]
        return self.define(shape, lambda i: x[(*i[:-1], i[-1] // width, i[-1] % width)], self.bounds[x])

    def convert(self, x):
        dtype = self.rng.choice([dtype for dtype in TYPES if dtype.numpy.kind != "u"])
        return self.define(x.shape, lambda i: cast(apply("and", cast(self.small(x, i), DType.INT32), 7), dtype))

    def positions(self, x):
        """An axis of `x`, and a feed of indices into it; None if that axis may be empty."""
        axis = self.rng.randrange(x.rank)
        if not x.shape[axis].value:
            return axis, None
        places = self.leaf([self.extent()], self.rng.choice([DType.INT32, DType.INT64]), fed=True)
        self.limits[places] = x.shape[axis].value
        return axis, places

    def gather(self, x):
        axis, places = self.positions(x)
        return places and self.define(
            _with(x.shape, axis, places.shape[0]),
            lambda i: x[_with(i, axis, build.lookup(places[i[axis]], x.shape[axis]))],
            self.bounds[x],
        )

    def scatter(self, x):
        axis, places = self.positions(x)
        if places is None or x.dtype is DType.FLOAT16:
            return None
        axes = make_axes(_with(x.shape, axis, places.shape[0]))
        at = [each.index for each in axes]
        position = _with(at, axis, build.lookup(places[at[axis]], x.shape[axis]))
        base, reducer = self.define(x.shape, lambda i: self.small(x, i)), self.rng.choice([Reducer.SUM, Reducer.MAX])
        made = Scatter(self.name(), base, axes, position, self.fresh(at, x.dtype), reducer)
        self.bounds[made] = 1000
        return made


def _with(items, place, item):
    return (*items[:place], item, *items[place + 1 :])


def _without(items, place):
    return (*items[:place], *items[place + 1 :])
