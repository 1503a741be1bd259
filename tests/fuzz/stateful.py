"""Random programs for `jit`, called at changing sizes. They branch on sizes in Python and write to Python state."""

import copy
import random
import warnings
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import torch

import fusewright
from fusewright.frontend.jit.sized import SizedPrograms
from tests.fuzz.compare import assert_alike
from tests.fuzz.generator import generate
from tests.fuzz.program import REJECTIONS
from tests.fuzz.referee import Referee

CALLS = 6
# How many calls were compared, and how many of them a program for many sizes served.
tally = Counter()


def generate_stateful(seed, statements=5):
    """Each added statement leaves the sizes of its tensor as they are, so the statements after it stay valid."""
    program, rng, lines, names = generate(seed, statements, CALLS), random.Random(seed), [], []
    names += [x.name for x in program.inputs]
    for statement in program.statements:
        lines.append(statement)
        name = statement.partition(" = ")[0]
        if "accumulate_" not in statement:
            names.append(name)
            lines += [_python(rng, name, names) for _ in range(rng.choice([0, 0, 1, 1, 2]))]
    return program._replace(statements=tuple(lines))


def _size(rng, names):
    x = rng.choice(names)
    plain = [f"{x}.numel()", f"sum({x}.shape)", f"len({x}.flatten())", f"max({x}.shape, default=1)", "state.count"]
    return rng.choice([*plain, *[f"(*{x}.shape, 2)[0]", f"(3, *{x}.size())[-1]"] * 2])


def _number(rng, names):
    a, b, k = _size(rng, names), _size(rng, names), rng.randint(2, 7)
    whole = [a, a, f"({a} + {b})", f"({a} - {b})", f"({a} * {k} - {b})", f"({k} - {a}) // 2", f"-{a} % {k}"]
    whole += [f"{a} // ({b} + 1)", f"min({a}, {k})", f"abs({a} - {k})", f"divmod({a}, {k})[1]", f"({a} >> 1)"]
    rounded = [f"math.ceil({a} / {k})", f"round({a} * 0.3)", f"math.floor({a} * 0.1 * {k})", f"int({a} * 0.25)"]
    return rng.choice(rounded if rng.random() < 0.15 else whole)


def _python(rng, x, names):
    a, b, k = _number(rng, names), _number(rng, names), rng.randint(2, 9)
    test = rng.choice([f"{a} > {k}", f"{a} % 2", f"{a} == {k}", f"{a} <= {b}", f"{a} / {k} < 1.5", f"{x}.gt(8).any()"])
    return rng.choice(
        [
            *[f"if {test}: {x} = {x}.clone().fill_({k % 2}) if {x}.dtype == torch.bool else {x}.add({k})"] * 3,
            *[f"if {x}.is_signed(): {x} = {x}.add({a} % 9)"] * 2,
            f"state.count += {rng.choice(['1', f'abs({a}) % 50'])}",
            f"state.last = {x}.clone()",
            f"state.total = state.total + {x}.ne(0).sum()",
            f"state.log = torch.cat([state.log, {x}.flatten()[:{k}].ne(0)])",
            f"state.table[{rng.choice('ab')!r}] = {rng.choice([a, f'{x}.shape', f'{a} / 4', f'bool({test})'])}",
            f"state.pair[0], state.pair[1] = state.pair[1], {rng.choice([a, f'{x}.ne(0).sum()'])}",
        ]
    )


class Holder(torch.nn.Module):
    """Keeps the state in its own attributes."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        vars(self).update(_fresh_state())

    def forward(self, *args):
        return self.function(self, *args)


def _fresh_state():
    tensors = {"total": torch.tensor(0), "log": torch.zeros(2, dtype=torch.bool), "last": torch.zeros(2)}
    return {"count": 2, "table": {"a": 0, "b": 0}, "pair": [3, 4], **tensors}


def _contents(state):
    return [state.count, state.total, state.log, state.last, *state.table.values(), *state.pair]


def compare_through_jit(program, checker=None):
    """Gives the number of calls that eager defines. The last call comes again until it gets a program of its own."""
    rng, function = random.Random(repr(program.inputs[:1])), program.function("state")
    dynamic, in_module = rng.choice([None, True]), rng.random() < 0.3
    state = Holder(function) if in_module else SimpleNamespace(**_fresh_state())
    jitted, reference, compared = fusewright.jit(state if in_module else function, dynamic=dynamic), _fresh_state(), 0
    for call in [*range(program.calls), *[program.calls - 1] * rng.choice([0, 0, 0, 5])]:
        expected_state = SimpleNamespace(**copy.deepcopy(reference))
        try:
            expected_args = program.arguments(call)
            with Referee():
                expected = function(expected_state, *expected_args)
        except REJECTIONS:
            continue
        args, reference = program.arguments(call), vars(expected_state)
        if checker:
            checker.storages = [x.untyped_storage() for x in args]
        with _counting(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            results = jitted(*args) if in_module else jitted(state, *args)
        assert_alike(results, args, expected, expected_args)
        for ours, theirs in zip(_contents(state), _contents(expected_state), strict=True):
            assert type(ours) is type(theirs)
            if isinstance(theirs, torch.Tensor):
                torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
            else:
                assert repr(ours) == repr(theirs)
        compared += 1
    tally["calls"] += compared
    return compared


def _counting():
    run = SizedPrograms.run_main

    def counted(*args):
        tally["general"] += 1
        return run(*args)

    return mock.patch.object(SizedPrograms, "run_main", counted)
