"""`torch.compile(model, backend="einfuse")`."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from einfuse._api.compile import settings_for
from einfuse._api.fallback import FallbackWarning
from einfuse._api.torch.runner import Runner
from einfuse._base.errors import InputError
from einfuse._base.precision import Precision
from einfuse._build.settings import Settings
from einfuse._expr.memo import compiling
from einfuse._frontends.torch.decompositions import decompositions
from einfuse._frontends.torch.partition import partition
from einfuse._frontends.torch.piece import Piece

Function = Callable[..., Any]
# What `torch.set_float32_matmul_precision` sets for the CPU. Unlike its own getter, this serves the newer settings too.
_PRECISIONS = {"tf32": Precision.HIGH, "bf16": Precision.MEDIUM}
_GRADIENTS = "this call needs gradients, so it runs in PyTorch; for inference, call it under torch.no_grad()"


def backend(
    module: GraphModule, examples: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Function:
    """`options` may hold `threads` and `target`, as for `einfuse.compile`. Inductor's modes make no difference."""
    chosen = {"target": "cpu", "threads": torch.get_num_threads(), **(options or {})}
    if len(chosen) > 2:
        raise InputError(f"the options are 'threads' and 'target', but {list(options or {})} were given")
    results = [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]
    if any(isinstance(result, torch.Tensor) and result.requires_grad for result in tree_leaves(results)):
        return _warning_once(module.forward, _GRADIENTS)
    compiler = aot_autograd(
        inference_compiler=functools.partial(_compile, settings_for(**chosen)),
        # Gradients may also flow through an input that the call writes to.
        fw_compiler=lambda graph, _: _boxed(_warning_once(graph.forward, _GRADIENTS)),
        bw_compiler=lambda graph, _: _boxed(graph.forward),
        decompositions=decompositions(),
    )
    compiled: Function = compiler(module, examples)
    return compiled


def _compile(settings: Settings, module: GraphModule, examples: Sequence[Any]) -> Function:
    def wrap(piece: Piece, weights: list[int]) -> Function:
        @functools.cache
        def runner(precision: str) -> Runner:
            return Runner(piece, weights, replace(settings, precision=_PRECISIONS.get(precision, Precision.HIGHEST)))

        # Dynamo does not compile again for every change of the setting, so it is read at each call.
        return lambda *args: runner(torch.backends.mkldnn.matmul.fp32_precision).run(args)

    traced, inputs = torch._guards.TracingContext.get().fw_metadata, module.graph.find_nodes(op="placeholder")
    first = len(traced.tokens)  # of the effects, which come before the inputs
    unchanged = set(traced.static_input_indices) - set(traced.mutated_inp_runtime_indices)
    weights = {inputs[first + place] for place in unchanged} | set(module.graph.find_nodes(op="get_attr"))
    with compiling():
        rest, refusals = partition(module, weights, wrap)
    message = f"einfuse does not support these operators, which run in PyTorch: {', '.join(refusals)}"
    return _boxed(_warning_once(rest.forward, message) if refusals else rest.forward)


def _boxed(function: Function) -> Function:
    """The calling convention of AOTAutograd."""

    def call(args: list[Any]) -> Any:
        return function(*args)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def _warning_once(function: Function, message: str) -> Function:
    """At the first call: while compiling, a warning that is made an error would reach the user as another."""
    pending = [message]

    def call(*args: Any) -> Any:
        if pending:
            warnings.warn(message, FallbackWarning, stacklevel=2)
            pending.clear()
        return function(*args)

    return call
