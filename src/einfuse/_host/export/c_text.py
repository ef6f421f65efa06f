"""The header and the example. Names from the model appear only inside string literals."""

import string
from collections.abc import Mapping, Sequence
from importlib import resources

from einfuse._expr.index import Var
from einfuse._host.export.objects import port_axes
from einfuse._host.ir import HostProgram
from einfuse._runtime.native.records import Status
from einfuse._runtime.plan import Port

_PLAIN = frozenset((string.ascii_letters + string.digits + " _.,:/+-*()[]").encode())


def header(name: str, plan: HostProgram, usual: Mapping[Var, int]) -> str:
    return _template("model.h").substitute(
        name=name,
        NAME=name.upper(),
        size_count=len(plan.sizes),
        input_count=len(plan.feeds),
        output_count=len(plan.results),
        most_axes=port_axes(plan),
        statuses=",\n".join(f"    {name.upper()}_{status.name} = {status:d}" for status in Status),
        size_names=", ".join([*(_literal(size.name) for size in plan.sizes), "0"]),
        usual_sizes=", ".join(str(usual[size]) for size in plan.sizes) or "0",
        inputs=_tensors(plan.feeds),
        outputs=_tensors(plan.results),
        threads=plan.threads,
    )


def example(name: str) -> str:
    return _template("example.c").substitute(name=name, NAME=name.upper())


def _template(file: str) -> string.Template:
    return string.Template(resources.files(__package__).joinpath(file).read_text("utf-8"))


def _tensors(ports: Sequence[Port]) -> str:
    rows = [
        f'{_literal(x.name)}, "{x.dtype}", {x.dtype.bytes}, {len(x.shape)}, {_literal(str(list(x.shape)))}'
        for x in ports
    ]
    return ",\n".join(f"    {{{row}}}" for row in [*rows, "0, 0, 0, 0, 0"])


def _literal(text: str) -> str:
    """An octal escape ends after three digits, where a hexadecimal one would swallow what follows."""
    data = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in data) + '"'
