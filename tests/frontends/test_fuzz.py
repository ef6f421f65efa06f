"""Mutants of valid text and records. Each must be refused with an `einfuse.Error`, or else give the right values."""

import copy
import json
import random
import re
import warnings

import numpy as np
import pytest
from support import EFFORT, assert_close
from support.random_schedules import kernels_of

import einfuse
from einfuse._base.errors import CompilerError
from einfuse._frontends.einstein import parse
from einfuse._schedule.keys import kernel_key
from einfuse._schedule.records import Record, parse_record
from einfuse._target.host import host_target
from einfuse._tensor.interpreter import interpret
from einfuse._tensor.ir import Stage

INPUTS = '{"x": "float32[n:6, 8]", "w": {"dtype": "float32", "shape": [8, 4]}, "p": "int32[3]"}'
STATEMENTS = [
    "t[N, M] +=! x[N, K] * w[K, M]; y[N, M] = t[N, M].call(`max`, [0.0])",
    "y[N, H] >=! x[N, H + K - 1].when([H + K >= 1, H + K < 9], const(-1.5)) where H in 8, K in 3",
    "y[I, M] = x[p[I] % 6, M // 2].cast(`int32`) << (M & 1) where M in 16",
    "w[p[I], M] +=. f_op(`abs`, x[0, M] / M.val()) where M in 4",
    "y[] max(2)=! x[N, K].when((N < K) | ~(K == 3), alter(`n:6`).cast(x.dtype()), merge_op=`any`)",
]
WRAPPERS = [
    '- einstein_v2("{}", input_dict={})',
    '- a, b = [3, "%d" % 4]; c = f"{{a * 2:>3}}" + b[0]; einstein_v2("{}", {}, extra_outputs=[] * max(a, 1)) ## note',
]
TOKEN = re.compile(r"\w+(?:\.\d+)?|\s+|[-+*/<>=!&|.]+|.")
ODD_TOKENS = [
    "\0",
    "\n",
    "é",
    "\ud800",
    "1e999",
    "9" * 30,
    "2147483648",
    "0",
    "-",
    "**",
    "lambda",
    "None",
    "True",
    "1j",
]
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2,
    3,
    7,
    2**31,
    2**70,
    1.5,
    float("nan"),
    "",
    "\0",
    "a b",
    "size0",
    "0 // 0",
    [],
    {},
]
ODD_VALUES += ["size0 - 9", "-" * 9000 + "1", "(" * 300, [[]], [1, "i0"], "vectorize", "parallel", "unroll", "i0", "k0"]


def mutated_text(text, rng):
    tokens, pool = TOKEN.findall(text), TOKEN.findall(" ".join(STATEMENTS))
    for _ in range(rng.choice([1, 1, 2, 3])):
        place, new = rng.randrange(len(tokens)), rng.choice(rng.choice([tokens, pool, ODD_TOKENS]))
        alike = [
            token
            for token in pool
            if (token.isalpha(), token.isupper()) == (tokens[place].isalpha(), tokens[place].isupper())
        ]
        tokens[place : place + 1] = rng.choice([[], [new], [new, tokens[place]], [rng.choice(alike)]])
    return "".join(tokens)


def mutated_data(data, rng):
    """With some of its nested values replaced, removed or repeated."""
    data = copy.deepcopy(data)
    for _ in range(rng.choice([1, 1, 2])):
        places, holders = [], [data]
        for holder in holders:
            keys = list(holder if isinstance(holder, dict) else range(len(holder)))
            places += [(holder, key) for key in keys]
            holders += [holder[key] for key in keys if isinstance(holder[key], list | dict)]
        (holder, key), (other, other_key), chance = rng.choice(places), rng.choice(places), rng.random()
        if chance < 0.15:
            del holder[key]
        elif chance < 0.3 and isinstance(holder, list):
            holder.insert(key, copy.deepcopy(holder[key]))
        else:
            holder[key] = copy.deepcopy(other[other_key] if chance < 0.55 else rng.choice(ODD_VALUES))
    return data


def unless_refused(function, *arguments):
    try:
        return function(*arguments)
    except CompilerError:
        raise
    except einfuse.Error:
        return None


def feeds_for(program):
    rng = np.random.default_rng(0)
    shapes = [[extent.evaluate(lambda _: 6) for extent in tensor.shape] for tensor in program.inputs]
    return {x.name: rng.integers(3, size=s).astype(x.dtype.numpy) for x, s in zip(program.inputs, shapes, strict=True)}


def is_small(program):
    extents = [[a.extent for a in x.all_axes] if isinstance(x, Stage) else x.shape for x in program.tensors]
    return all(np.prod([float(n.evaluate(lambda _: 6) + 1) for n in each]) < 1e5 for each in extents)


@pytest.mark.parametrize("seed", range(4 * EFFORT))
def test_einstein_text(seed):
    rng, accepted = random.Random(seed), []
    for _ in range(600):
        wrapper, statements = rng.choice(WRAPPERS), rng.choice(STATEMENTS)
        if rng.random() < 0.6:
            text = wrapper.format(mutated_text(statements, rng), INPUTS)
        else:
            text = mutated_text(wrapper.format(statements, INPUTS), rng)
        if (program := unless_refused(parse, text)) and is_small(program):
            accepted.append((text, program))
    assert 20 < len(accepted) < 300
    for text, program in rng.sample(accepted, 6):
        expected = unless_refused(interpret, program, feeds := feeds_for(program))
        actual = unless_refused(einfuse.compile(text).run, feeds)
        if expected is not None:
            assert_close(actual, expected, text)


PRODUCT = f'- einstein_v2("{STATEMENTS[0]}", input_dict={INPUTS})'


def check_product(module):
    feeds = feeds_for(program := parse(PRODUCT))
    assert_close(module.run(feeds), interpret(program, feeds), [kernel.schedule for kernel in module.kernels])


def check_schedules(rebuild, lines, rng):
    accepted = [schedule for line in lines if (schedule := unless_refused(rebuild, PRODUCT, line))]
    assert 0 < len(accepted) < len(lines)
    for schedule in rng.sample(accepted, min(len(accepted), 5)):
        if module := unless_refused(einfuse.compile, schedule):
            check_product(module)


@pytest.mark.parametrize("seed", range(2 * EFFORT))
def test_the_record_of_a_schedule(seed):
    schedule, rng = einfuse.Schedule(PRODUCT), random.Random(seed)
    schedule.split("y", "i0", "max(n // 2, 1)").annotate("y", "i0o", "parallel").annotate("y", "i1", "vectorize")
    schedule.rfactor("t", 2, 4, "part").compute_at("t", "y", "i0o").cache_read("w", ["part"], "copy")
    schedule.storage_align("copy", 0, 8, 1).fuse("part", ["i0", "i1"]).pragma("t", "i0", "auto_unroll_max_step", 16)
    schedule.pack("part", 0, "packed", [1, 0, 3]).prefetch("copy", "i0", "w", "i0 * 4")
    record = json.loads(schedule.to_record())
    check_schedules(einfuse.Schedule.from_record, [json.dumps(mutated_data(record, rng)) for _ in range(300)], rng)


@pytest.mark.parametrize("seed", range(2 * EFFORT))
def test_a_line_of_an_ansor_log(seed):
    steps = [["SP", 2, 0, 6, [1, 2], 1], ["SP", 2, 4, 8, [4], 1], ["RE", 2, [0, 1, 4, 2, 5, 3]], ["FSP", 3, 0, 0, 1]]
    steps += [["CA", 2, 3, 0], ["AN", 3, 0, 3], ["FU", 3, [1, 2]], ["PR", 2, 0, "auto_unroll_max_step$16"]]
    steps += [["CHR", 1, "local", [2]], ["SA", 2, 0, 8, 1]]
    record, rng = {"i": [["task"], [[], steps]], "v": "v0.6"}, random.Random(seed)
    check_product(einfuse.compile(einfuse.Schedule.from_ansor(PRODUCT, json.dumps(record))))
    check_schedules(einfuse.Schedule.from_ansor, [json.dumps(mutated_data(record, rng)) for _ in range(300)], rng)


@pytest.mark.parametrize("seed", range(2 * EFFORT))
def test_a_file_of_tuning_records(seed, tmp_path):
    """A record that is damaged, or that does not apply, costs only its kernel's tuning."""
    rng, path, hits = random.Random(seed), tmp_path / "tuning.jsonl", 0
    (kernel,) = kernels_of(PRODUCT)
    steps = [
        ["split", "s1", "i0", "max(size0 // 2, 1)"],
        ["annotate", "s1", "i0o", "parallel"],
        ["compute_at", "s0", "s1", "i0o"],
    ]
    line = Record("choice", kernel_key(kernel), host_target().key, 1, steps, extents=[6.0], time=1).line
    for _ in range(2000):
        record = parse_record(mutated_text(line, rng))
        assert record is None or parse_record(record.line) is not None
    for text in [line, *(json.dumps(mutated_data(json.loads(line), rng)) for _ in range(12))]:
        path.write_text(f'{text}\n{{"einfuse_record":2}}\n')
        with warnings.catch_warnings(action="ignore"):
            check_product(module := einfuse.compile(PRODUCT, threads=1, records=path))
        hits += module.records.hits
    assert 0 < hits < 13
