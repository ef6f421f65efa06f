"""Seeded random NumPy programs, with views and writes, judged by NumPy. Small whole numbers keep most results exact."""

import numpy as np
import pytest
from support import EFFORT
from support.like_numpy import check

TYPES = ["?", "i1", "u1", "i4", "i8", "f4", "f8", "c16"]
UNARY = ["-{a}", "abs({a})", "{a}.T", "{a}.copy()", "np.square({a})", "{a} * 2", "{a} + 0.5", "3 - {a}", "{a} > 1"]
UNARY += ["{a}[{key}]", "{a}[{key}]", "{a}.astype('{dtype}')", "{a}.reshape(-1).copy()", "np.flip({a}, {axis})"]
UNARY += ["{a}.sum({axis})", "{a}.max({axis}, keepdims=True)", "{a}.argmin({axis})", "{a}.cumsum({axis})", "{a} / 4"]
UNARY += ["np.sort({a}, {axis})", "np.roll({a}, 1, {axis})", "np.pad({a}, 1, 'edge')", "np.diff({a}, axis={axis})"]
UNARY += ["np.minimum.accumulate({a}, {axis})", "{a}.any({axis})", "{a} // 2", "{a} % 3", "np.clip({a}, 0, 2)"]
BINARY = ["{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} <= {b}", "{a} != {b}", "{a} & {b}", "np.maximum({a}, {b})"]
BINARY += ["{a} @ {b}", "np.where({a} > 0, {a}, {b})", "np.concatenate([{a}, {b}], {axis})", "np.stack([{a}, {b}])"]
WRITES = ["{a}[{key}] = {b}[{key}]", "{a}[{key}] += 1", "{a}[{key}] = 2", "{a} *= {b}", "{a}[{a} > 1] = 0"]
SUBSCRIPTS = [":", "1:", ":-1", "::2", "::-1", "1:-1", "0", "-1", "None", "[1, 0]", "-2:"]


def arguments(seed, extents):
    rng = np.random.default_rng(seed)
    shapes = [[extents[axis] for axis in axes] for axes in ([0, 1], [1], [0, 1], [2, 1, 0])]
    return tuple(
        rng.integers(0, 4, shape).astype(dtype) for shape, dtype in zip(shapes, rng.choice(TYPES, 4), strict=True)
    )


def random_function(seed, calls):
    """Each statement is kept if NumPy takes it for all the calls, and if complex numbers need no order."""
    rng, lines, names, owned = np.random.default_rng(seed), [], list("abcd"), []

    def defined(lines):
        scope = {"np": np, "__name__": "authors"}
        exec("def function(a, b, c, d):\n" + "".join(f"    {line}\n" for line in lines), scope)
        return scope["function"]

    while len(lines) < 8:
        is_write = owned and rng.random() < 0.3
        a, b = rng.choice(owned if is_write else names[-5:]), rng.choice(names)
        key = ", ".join(rng.choice(SUBSCRIPTS, rng.integers(1, 3)))
        form = rng.choice(WRITES if is_write else UNARY + BINARY)
        text = form.format(a=a, b=b, key=key, axis=rng.integers(-1, 2), dtype=rng.choice(TYPES[3:]))
        name = a if is_write else f"t{len(lines)}"
        line = text if is_write else f"{name} = {text}"
        try:
            results = [defined([*lines, line, f"return {name}, {a}, {b}"])(*call) for call in calls]
        except (TypeError, ValueError, IndexError, OverflowError, Warning):
            continue
        needs_order = any(word in text for word in ("max", "min", "sort", "<", ">", "clip"))
        if (needs_order and any(map(np.iscomplexobj, results[0]))) or not 0 < np.size(results[0][0]) < 2000:
            continue
        lines.append(line)
        if not is_write:
            names.append(name)
            owned += [name] * (results[0][0].flags.writeable and np.ndim(results[0][0]) > 0)
    return defined([*lines, f"return {', '.join(names[4:])}"]), lines


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(24 * EFFORT))
def test_random_functions(seed):
    calls = [arguments(seed, extents) for extents in ([3, 3, 2], [5, 5, 4], [17, 17, 3])]
    for array in (array for call in calls for array in call):
        array.flags.writeable = False
    function, lines = random_function(seed, calls)
    print("\n".join(lines))
    check(function, *calls)
