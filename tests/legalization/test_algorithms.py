"""The pure algorithms, each against brute force or a tiny graph, with no export and no runtime."""

import itertools
import math
import random

import pytest
import torch
from torch import fx

from etbackend._compat import FakeTensorMode, exir
from etbackend._ir import binding, graphs, traits
from etbackend._ir.constants import Constant
from etbackend._ir.graphs import PERMUTE, VIEW
from etbackend._ir.traits import Trait
from etbackend.forms import chains, minimum_cut
from etbackend.legalization import ranges
from etbackend.legalization.driver import until_accepted

pytestmark = pytest.mark.unit

aten = exir.edge_ops.aten
SEEDS = range(40)


def placeholder(like):
    node = fx.Graph().placeholder("x")
    node.meta["val"] = FakeTensorMode().from_tensor(like)
    node.graph.output(())
    return node


def call(op, x, *args, **kwargs):
    return graphs.add_call(x.graph.output_node(), op, x, *args, **kwargs)


def factors(draw, number):
    sizes = [1] * draw.randint(1, 4)
    for prime in (2, 3):
        while number % prime == 0:
            sizes[draw.randrange(len(sizes))] *= prime
            number //= prime
    return sizes


def test_a_shortened_chain_moves_each_element_to_the_same_place():
    shortened = 0
    for draw in map(random.Random, SEEDS):
        want = x = torch.arange(72).view(factors(draw, 72))
        steps = [placeholder(x)]
        for _ in range(4):
            op, argument = VIEW, factors(draw, 72)
            if draw.random() < 0.6:
                op, argument = PERMUTE, draw.sample(range(want.dim()), want.dim())
            steps.append(call(op, steps[-1], argument))
            want = op(want, argument).contiguous()
        if found := chains.shortest(steps[1:]):
            shortened += 1
            assert torch.equal(x.view(found[0]).permute(found[1]).reshape(want.shape), want)
    assert shortened > len(SEEDS) / 2


def test_a_chain_that_undoes_itself_needs_no_permute():
    there = call(PERMUTE, placeholder(torch.empty(2, 3, 4)), [0, 2, 1])
    wide = call(VIEW, there, [2, 1, 4, 3])
    assert chains.shortest([there, wide, call(PERMUTE, wide, [0, 3, 1, 2])]) == ([24], [0])


@pytest.mark.parametrize("seed", SEEDS[:15])
def test_the_minimum_cut_leaves_the_fewest_transposes(seed):
    draw, free, fixed = random.Random(seed), range(6), [minimum_cut._FIRST, minimum_cut._LAST]
    values = [placeholder(torch.empty(1, 3, 4, 4)) for _ in range(9)]
    ends = {value: set(draw.sample([*free, *fixed], draw.randint(2, 3))) for value in values}

    def transposes(last):
        return sum(bool(sides & last and sides - last) for sides in ends.values())

    choices = (set(c) for count in range(7) for c in itertools.combinations(free, count))
    fewest = min(transposes({*choice, minimum_cut._LAST}) for choice in choices)
    assert transposes(minimum_cut._on_the_last_side(ends, [])) == fewest


@pytest.mark.parametrize("name", ["add", "sub", "mul", "remainder", "fmod", "neg", "abs"])
def test_a_range_holds_every_result(name):
    for draw in map(random.Random, SEEDS):
        first, second = (sorted(draw.sample(range(-9, 10), 2)) for _ in range(2))
        low, high = ranges._of_arithmetic(name, {"self": first, "other": second}, tuple)
        x, y = torch.arange(first[0], first[1] + 1)[:, None], torch.arange(second[0], second[1] + 1)
        results = getattr(torch, name)(*([x] if name in ("neg", "abs") else [x, y[y != 0]]))
        assert low <= results.min() and results.max() <= high < math.inf


def test_the_driver_keeps_the_first_reason_and_ends_when_nothing_new_is_refused():
    answers, seen = iter([{"a": 1}, {"a": 2, "b": 3}, {"b": 4}]), []

    def attempt(vetoes):
        seen.append(dict(vetoes))
        return len(seen), next(answers)

    assert until_accepted(attempt) == 3
    assert seen == [{}, {"a": 1}, {"a": 1, "b": 3}]


def test_an_operator_has_its_traits_in_every_spelling():
    for op in (torch.ops.aten.permute.default, PERMUTE, "aten.permute_copy.default"):
        assert traits.has(op, Trait.TRANSPOSE) and not traits.has(op, Trait.RESHAPE)
    assert not traits.has(torch.ops.aten.view.dtype, Trait.MOVEMENT)
    assert not traits.has(torch.ops.aten.index_copy.default, Trait.LOOKUP)


@pytest.mark.parametrize(
    ("op", "args", "is_idle"),
    [
        (VIEW, [[3, -1]], True),
        (VIEW, [[9]], False),
        (PERMUTE, [[-2, 1]], True),
        (PERMUTE, [[1, 0]], False),
        (aten.flip.default, [[0]], False),
        (aten.slice_copy.Tensor, [0, 0, 99], True),
        (aten.constant_pad_nd.default, [[0, 0]], True),
        (aten.constant_pad_nd.default, [[1, -1]], False),
    ],
)
def test_idle_means_that_the_result_is_the_operand(op, args, is_idle):
    x = torch.randn(3, 3)
    assert (
        traits.is_idle(call(op, placeholder(x), *args)) == is_idle == torch.equal(op(x, *args), x)
    )


def test_arguments_are_bound_by_name_with_their_defaults():
    bound = binding.bind(torch.ops.aten.avg_pool2d.default, ("x", 3), {"ceil_mode": True})
    assert list(bound.values()) == ["x", [3, 3], [], [0, 0], True, True, None]


def test_equal_constants_are_computed_once_however_long_their_chain():
    def chain():
        constant = Constant.literal(torch.zeros(2))
        for _ in range(2000):
            constant = Constant.call(aten.add.Scalar, constant, 1)
        return constant

    known = {}
    result = chain().evaluate(known)
    assert result.tolist() == [2000, 2000] and chain().evaluate(known) is result
