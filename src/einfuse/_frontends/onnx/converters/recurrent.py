"""RNN, GRU and LSTM."""

import functools
from collections.abc import Callable, Sequence

from einfuse._base.errors import ProgramError, UnsupportedError
from einfuse._expr import build
from einfuse._expr.scalar import Expr
from einfuse._frontends.onnx.node import Node, converts
from einfuse._ops import recurrent, scalars
from einfuse._ops.builder import Builder, check_rank
from einfuse._ops.scalars import add, mul
from einfuse._ops.views import transpose
from einfuse._tensor.ir import Tensor

_tanh = functools.partial(build.apply, "tanh")
# Each with the defaults of its alpha and beta, if it takes them.
_ACTIVATIONS: dict[str, tuple[Callable[..., Expr], list[float]]] = {
    "affine": (lambda x, alpha, beta: add(mul(x, alpha), beta), [1, 0]),
    "elu": (scalars.elu, [1]),
    "hardsigmoid": (scalars.hard_sigmoid, [0.2, 0.5]),
    "leakyrelu": (scalars.leaky_relu, [0.01]),
    "relu": (scalars.relu, []),
    "scaledtanh": (lambda x, alpha, beta: mul(_tanh(mul(x, beta)), alpha), [1, 1]),
    "sigmoid": (scalars.sigmoid, []),
    "softplus": (scalars.softplus, []),
    "softsign": (scalars.softsign, []),
    "tanh": (_tanh, []),
    "thresholdedrelu": (scalars.thresholded_relu, [1]),
}
_USUAL = {"RNN": [b"tanh"], "GRU": [b"sigmoid", b"tanh"], "LSTM": [b"sigmoid", b"tanh", b"tanh"]}
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _activations(node: Node, directions: int) -> list[list[recurrent.Activation]]:
    usual, limit = _USUAL[node.operator], node["clip"]
    names = [name.decode(errors="replace").lower() for name in node["activations"] or usual * directions]
    if len(names) < len(usual) * directions:
        raise ProgramError(f"it names {len(names)} activations instead of {len(usual) * directions}")
    supplies = [iter(node[f"activation_{name}"] or ()) for name in ("alpha", "beta")]

    def activation(place: int) -> recurrent.Activation:
        if names[place] not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {names[place]!r} is not supported")
        function, defaults = _ACTIVATIONS[names[place]]
        parameters = list(map(next, supplies, defaults))
        # As in ONNX Runtime, only gates are clipped, and not the memory on its way out.
        is_clipped = limit is not None and place % len(usual) < 2
        return lambda x: function(scalars.clip(x, -limit, limit) if is_clipped else x, *parameters)

    return [[activation(side * len(usual) + place) for place in range(len(usual))] for side in range(directions)]


def layer_of(g: Builder, node: Node, quantizes: bool = False) -> Sequence[Tensor | None]:
    def swapped(x: Tensor) -> Tensor:
        check_rank(x, 3, 3)
        return transpose(g, x, [1, 0, 2]) if node["layout"] else x

    backward, r = node.choice("direction", _DIRECTIONS), node.input(2)
    activations = _activations(node, len(backward))
    layer = recurrent.Layer(
        swapped(node.x), node.input(1), r, node.optional(3), node.optional(4), backward, activations, quantizes
    )
    if node["hidden_size"] is not None and r.rank:
        g.equate(node["hidden_size"], r.shape[-1], "hidden_size is {}, but the weights have {} units")
    initial, keeps_all = [x and swapped(x) for x in map(node.optional, (5, 6))], any(node.wanted[:1])
    if node.operator == "LSTM":
        every, *last = recurrent.lstm(g, layer, initial, node.optional(7), bool(node["input_forget"]), keeps_all)
    elif node.operator == "GRU":
        every, *last = recurrent.gru(g, layer, initial[0], bool(node["linear_before_reset"]), keeps_all)
    else:
        every, *last = recurrent.rnn(g, layer, initial[0], keeps_all)
    return [transpose(g, every, [2, 0, 1, 3]) if every and node["layout"] else every, *(x and swapped(x) for x in last)]


converts(*_USUAL)(layer_of)
