"""Recurrent layers. All inputs are projected by one product before the loop, and both directions share its trips.

Sequences are [time, batch, features]; weights and states have the direction first. Half precision runs in float32.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from einfuse._base.dtypes import DType
from einfuse._expr import build
from einfuse._expr.index import Index
from einfuse._expr.scalar import Expr
from einfuse._ops.broadcast import cast, widen
from einfuse._ops.builder import Builder, check_rank
from einfuse._ops.control import loop
from einfuse._ops.generators import full
from einfuse._ops.quantization import dequantize, dynamic_quantize
from einfuse._ops.scalars import add, mul, sub
from einfuse._tensor.ir import Reducer, Shape, Tensor

Activation = Callable[[Expr], Expr]
Gate = Callable[[int, Shape], Expr]  # the projected input of one gate, at (direction, batch, unit)
Cell = Callable[[Gate, Sequence[Tensor]], Sequence[Tensor]]


@dataclass(frozen=True)
class Layer:
    """`bias` holds that of `w` and then that of `r`. `backward` and `activations` have an entry for each direction.

    If it `quantizes`, what is multiplied by the weights is first rounded to bytes over its own range.
    """

    x: Tensor
    w: Tensor
    r: Tensor
    bias: Tensor | None
    lengths: Tensor | None
    backward: Sequence[bool]
    activations: Sequence[Sequence[Activation]]
    quantizes: bool = False


class _Recurrence:
    def __init__(self, g: Builder, layer: Layer, gates: int) -> None:
        check_rank(layer.x, 3, 3)
        check_rank(layer.r, 3, 3)
        self.g, self.layer, self.gates = g, layer, gates
        (self.steps, batch, self.features), self.units = layer.x.shape, layer.r.shape[2]
        self.shape = g.resolve([len(layer.backward), batch, self.units])
        self.w = self.operand(layer.w, [gates * self.units, self.features], "input weights")
        self.r = self.operand(layer.r, [gates * self.units, self.units], "recurrent weights")
        self.bias = self.operand(layer.bias, [2 * gates * self.units], "biases")
        if layer.lengths is not None:
            g.equate_shapes(layer.lengths.shape, [batch], "the lengths and the batch")

    def operand(self, given: Tensor | None, extents: Sequence[Index], what: str) -> Tensor:
        shape = [self.shape[0], *extents]
        if given is None:
            return full(self.g, shape, build.const(0, self.layer.x.dtype.accumulator))
        self.g.equate_shapes(given.shape, shape, f"the {what} and those that the layer needs")
        return widen(self.g, given)

    def by_direction(self, direction: Index, values: Sequence[Expr]) -> Expr:
        return build.select(build.less(direction, 1), values[0], values[-1])

    def activate(self, which: int, i: Shape, value: Expr) -> Expr:
        return self.by_direction(i[0], [functions[which](value) for functions in self.layer.activations])

    def _rounded(self, x: Tensor, kept: int) -> Tensor:
        return dequantize(self.g, *dynamic_quantize(self.g, x, kept), x.dtype) if self.layer.quantizes else x

    def product(self, h: Tensor, gates: range) -> Gate:
        """`h` times the recurrent weights of some gates."""
        h, units, first = self._rounded(h, 1), self.units, gates.start * self.units

        def term(i: Shape, k: Shape) -> Expr:
            return mul(h[i[0], i[1], k[0]], self.r[i[0], first + i[2], k[0]])

        total = self.g.reduce("recurrence", [*self.shape[:2], len(gates) * units], [units], Reducer.SUM, term)
        return lambda gate, i: total[i[0], i[1], (gate - gates.start) * units + i[2]]

    def _length(self, b: Index) -> Expr:
        lengths = self.layer.lengths
        return build.index_value(self.steps) if lengths is None else build.cast(lengths[b], DType.INT64)

    def _time(self, trip: Expr, direction: Index, b: Index) -> Index:
        """The step of the sequence that a trip works on, and also the trip that works on a step."""
        mirrored = build.apply("max", sub(sub(self._length(b), 1), trip), 0)
        if self.layer.lengths is None and (index := build.to_index(trip)) is not None:
            return index + (self.steps - 1 - 2 * index) * (
                direction if len(self.layer.backward) > 1 else self.layer.backward[0]
            )
        return build.lookup(
            self.by_direction(direction, [mirrored if x else trip for x in self.layer.backward]), self.steps
        )

    def _projected(self, merged_gates: int) -> Tensor:
        """[direction, time, batch, gates' units], with the recurrent bias of the first `merged_gates` added too."""
        g, x, width = self.g, self._rounded(widen(self.g, self.layer.x), 0), self.gates * self.units
        shape = [self.shape[0], self.steps, self.shape[1], width]

        def term(i: Shape, k: Shape) -> Expr:
            return mul(x[i[1], i[2], k[0]], self.w[i[0], i[3], k[0]])

        def both(i: Shape) -> Expr:
            return add(
                self.bias[i],
                build.select(build.less(i[1], merged_gates * self.units), self.bias[i[0], width + i[1]], 0),
            )

        total, bias = (
            g.reduce("projection", shape, [self.features], Reducer.SUM, term),
            g.compute("bias", shape[::3], both),
        )
        return g.compute("bias", shape, lambda i: add(total[i], bias[i[::3]]))

    def run(
        self, cell: Cell, initial: Sequence[Tensor | None], merged_gates: int, keeps_all: bool
    ) -> list[Tensor | None]:
        """Every hidden state as [time, direction, batch, units] if `keeps_all`, and then the last of each state."""
        g, projected = self.g, self._projected(merged_gates)

        def step(trip: Tensor, old: Sequence[Tensor]) -> list[Tensor]:
            def gate(number: int, i: Shape) -> Expr:
                return projected[i[0], self._time(trip[()], i[0], i[1]), i[1], number * self.units + i[2]]

            def held(new: Tensor, state: Tensor) -> Tensor:
                return self._within(new, lambda _: trip[()], 1, state)

            new = list(map(held, cell(gate, old), old))
            return new + new[:keeps_all]

        states = [self.operand(state, self.shape[1:], "initial states") for state in initial]
        results = loop(g, self.steps, states, step)
        every = None
        if keeps_all:
            stack = results.pop()
            in_order = g.compute(
                "hidden", stack.shape, lambda i: stack[(self._time(build.index_value(i[0]), *i[1:3]), *i[1:])]
            )
            every = cast(g, self._within(in_order, lambda i: build.index_value(i[0]), 2), self.layer.x.dtype)
        # As in ONNX Runtime, an empty sequence leaves zeros.
        last = [self._within(state, lambda _: build.index_value(0), 1) for state in results]
        return [every, *(cast(g, state, self.layer.x.dtype) for state in last)]

    def _within(
        self, x: Tensor, time: Callable[[Shape], Expr], batch_axis: int, otherwise: Tensor | None = None
    ) -> Tensor:
        """`x` until each sequence ends, and after that `otherwise`, or zeros."""
        if self.layer.lengths is None:
            return x

        def body(i: Shape) -> Expr:
            is_live = build.apply("lt", time(i), self._length(i[batch_axis]))
            return build.select(is_live, x[i], 0 if otherwise is None else otherwise[i])

        return self.g.compute("within", x.shape, body)


def rnn(g: Builder, layer: Layer, hidden: Tensor | None, keeps_all: bool) -> list[Tensor | None]:
    this = _Recurrence(g, layer, 1)

    def cell(given: Gate, old: Sequence[Tensor]) -> list[Tensor]:
        fed_back = this.product(old[0], range(1))
        return [g.compute("hidden", this.shape, lambda i: this.activate(0, i, add(given(0, i), fed_back(0, i))))]

    return this.run(cell, [hidden], 1, keeps_all)


def gru(g: Builder, layer: Layer, hidden: Tensor | None, resets_last: bool, keeps_all: bool) -> list[Tensor | None]:
    """The gates are update, reset and candidate. `resets_last` applies the reset after the recurrent weights."""
    this = _Recurrence(g, layer, 3)

    def cell(given: Gate, old: Sequence[Tensor]) -> list[Tensor]:
        (h,), fed_back = old, this.product(old[0], range(2 + resets_last))

        def gate(number: int, i: Shape) -> Expr:
            return this.activate(0, i, add(given(number, i), fed_back(number, i)))

        def reset_last(_: int, i: Shape) -> Expr:
            return mul(gate(1, i), add(fed_back(2, i), this.bias[i[0], 5 * this.units + i[2]]))

        reset = (
            reset_last
            if resets_last
            else this.product(g.compute("reset", this.shape, lambda i: mul(gate(1, i), h[i])), range(2, 3))
        )

        def updated(i: Shape) -> Expr:
            candidate = this.activate(1, i, add(given(2, i), reset(2, i)))
            return add(mul(sub(1, gate(0, i)), candidate), mul(gate(0, i), h[i]))

        return [g.compute("hidden", this.shape, updated)]

    return this.run(cell, [hidden], 3 - resets_last, keeps_all)


def lstm(
    g: Builder,
    layer: Layer,
    initial: Sequence[Tensor | None],
    peepholes: Tensor | None,
    is_coupled: bool,
    keeps_all: bool,
) -> list[Tensor | None]:
    """The gates are input, output, forget and candidate. If `is_coupled`, the forget gate is 1 - input."""
    this = _Recurrence(g, layer, 4)
    peeks = peepholes and this.operand(peepholes, [3 * this.units], "peepholes")

    def cell(given: Gate, old: Sequence[Tensor]) -> list[Tensor]:
        fed_back = this.product(old[0], range(4))

        def gate(number: int, i: Shape, memory: Tensor) -> Expr:
            total = add(given(number, i), fed_back(number, i))
            if peeks is not None and number < 3:
                total = add(total, mul(peeks[i[0], number * this.units + i[2]], memory[i]))
            return this.activate(number // 3, i, total)

        def remembered(i: Shape) -> Expr:
            kept = sub(1, gate(0, i, old[1])) if is_coupled else gate(2, i, old[1])
            return add(mul(kept, old[1][i]), mul(gate(0, i, old[1]), gate(3, i, old[1])))

        memory = g.compute("memory", this.shape, remembered)
        return [
            g.compute("hidden", this.shape, lambda i: mul(gate(1, i, memory), this.activate(2, i, memory[i]))),
            memory,
        ]

    return this.run(cell, initial, 4, keeps_all)
