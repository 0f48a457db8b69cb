"""Lowering leaves the model as it was, carries its state, and says what it cannot carry."""

import collections
import copy
import dataclasses
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from support import Model, assert_runs_like, load, weight
from torch import nn

import etbackend
from etbackend import EtBackendError

pytestmark = pytest.mark.slow

X = torch.randn(2)
Pair = collections.namedtuple("Pair", "first second")


def lower(model, **options):
    return etbackend.lower(model, (X,), SamplePartitioner(**options))


class Alike:
    def __repr__(self):
        return "alike"


class Slotted:
    __slots__ = ("graph", "meta")

    def __init__(self, *items):
        self.graph, self.meta = items


@dataclasses.dataclass(frozen=True)
class Frozen:
    training: object
    code: object


CONTAINERS = [
    lambda a, b: [a, b],
    lambda a, b: (a, b),
    lambda a, b: collections.deque([a, b]),
    lambda a, b: {Alike(): a, Alike(): b},
    lambda a, b: {1: a, "1": b},
    lambda a, b: collections.OrderedDict([("a.b", a), ("a_b", b)]),
    lambda a, b: SimpleNamespace(meta=a, _modules=b),
    Pair,
    Slotted,
    Frozen,
]


def children(holder):
    if isinstance(holder, dict):
        return list(holder.values())
    if isinstance(holder, Slotted):
        return [holder.graph, holder.meta]
    return list(holder if hasattr(holder, "__iter__") else vars(holder).values())


def nest(draw, depth):
    """Return a chain of random containers. Each leaf is a list of one tensor."""
    inner = [torch.randn(2)]
    for _ in range(depth):
        pair = [inner, [torch.randn(2)] if draw.random() < 0.4 else "text"]
        draw.shuffle(pair)
        inner = draw.choice(CONTAINERS)(*pair)
    return inner


def everything(root):
    found = [root]
    for item in found:
        found += [] if isinstance(item, torch.Tensor | str) else children(item)
    return found


def leaves(root):
    return [item for item in everything(root) if isinstance(item, list) and len(item) == 1]


@pytest.mark.parametrize("seed", range(6))
def test_a_random_nest_of_containers(seed):
    draw = random.Random(seed)
    root = nest(draw, depth=14)
    actions = [draw.choice(["read", "write", "rebind"]) for _ in leaves(root)]

    def forward(m, x, fails=False):
        for leaf, action in zip(leaves(m.meta), actions, strict=True):
            if action == "write":
                leaf[0].add_(x)
            elif action == "rebind":
                leaf[0] = leaf[0] * 0.5 + x
            x = x * 0.5 + leaf[0]
        return x.no_such_method() if fails else x

    objects, values = everything(root), [leaf[0].clone() for leaf in leaves(root)]
    with pytest.raises(EtBackendError, match="no_such_method"):
        lower(Model(lambda m, x: forward(m, x, fails=True), meta=root))
    lowered = lower(model := Model(forward, meta=root))
    assert list(map(id, everything(model.meta))) == list(map(id, objects))
    assert all(map(torch.equal, (leaf[0] for leaf in leaves(root)), values))

    reference = copy.deepcopy(model)
    model(X)
    assert_runs_like(reference, lowered, (X,), (X * 2,), (X,))


def test_a_nest_deeper_than_the_recursion_limit():
    root = leaf = [torch.ones(2)]
    for _ in range(1500):
        root = [root]

    def forward(m, x):
        leaf[0] = leaf[0] + x
        return leaf[0] * 2

    model = Model(forward, root=root)
    assert_runs_like(model, lower(model), (X,), (X,))


def test_a_tensor_in_a_closure_is_state():
    total = torch.zeros(2)
    lowered = lower(model := Model(lambda m, x: total.add_(x) * 2))
    assert not total.any()
    assert_runs_like(model, lowered, (X,), (X,))


def test_a_parameter_that_is_changed_through_a_list():
    w = nn.Parameter(torch.ones(2), requires_grad=False)
    lowered = lower(model := Model(lambda m, x: m.all[0].add_(x) * m.w, w=w, all=[w]))
    assert model.all[0] is w and w.eq(1).all()
    assert_runs_like(model, lowered, (X,), (X,))


def test_changes_that_the_program_cannot_carry_are_named_and_undone():
    calls = 0

    def forward(m, x):
        nonlocal calls
        calls += 1
        m.cache.step += 1
        return x * m.cache.step * calls

    def in_an_array(m, x):
        m.counts[0] += 1
        return x * float(m.counts[0])

    with pytest.raises(EtBackendError, match=r"'cache.step', a Python number.*calls"):
        lower(model := Model(forward, cache=SimpleNamespace(step=0)))
    assert (model.cache.step, calls) == (0, 0)
    with pytest.raises(EtBackendError, match="writes into the array 'counts'"):
        lower(model := Model(in_an_array, counts=np.zeros(2)))
    assert not model.counts.any()


def test_weights_that_change_before_saving_are_kept_or_refused():
    large = weight(2, 300_000)
    model = Model(lambda m, x: (x * m.small) @ m.large, small=weight(2), large=large)
    lowered, want = lower(model, exclude=["mul", "matmul", "mm"]), model(X).detach()
    model.small.data.zero_()
    torch.testing.assert_close(load(lowered)(X), want)
    model.large.data.zero_()
    with pytest.raises(EtBackendError, match=r"'large' has changed since lower\(\)"):
        load(lowered)


def test_threads_and_inference_mode():
    def job(model):
        with torch.inference_mode():
            return lower(model)

    sparse = torch.eye(2).to_sparse()
    models = [Model(lambda m, x: m.t.add_(x) * 2, t=torch.randn(2), unused=sparse) for _ in "ab"]
    with ThreadPoolExecutor(2) as pool:
        for model, lowered in zip(models, list(pool.map(job, models)), strict=True):
            assert_runs_like(model, lowered, (X,), (X,))
