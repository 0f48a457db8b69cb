"""A change of Python state is an error if a later call could notice it, and harmless if not."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch
from support import Model, assert_runs_like, host_tensors
from torch import nn

import etbackend
from etbackend import EtBackendError

X = torch.randn(4)


def starts_as_none(m, x):
    m.held = x if m.held is None else m.held + x
    return x * m.held


def scales_by_a_count(m, x):
    m.held += 1
    return x * m.held


def acts_on_the_hundredth_call(m, x):
    m.held += 1
    return -x if m.held == 100 else x + 1


def toggles(m, x):
    m.held = not m.held
    return x + 1 if m.held else x - 1


def differs_at_first(m, x):
    is_first, m.held = m.held, False
    return x * 2 if is_first else x * 3


def keeps_a_history(m, x):
    m.held.append(x)
    return torch.stack(m.held).sum(0)


def remembers_its_first_input(m, x):
    return x - m.held.setdefault("first", x)


def steps_an_array(m, x):
    m.held += 1
    return x * float(m.held[0])


HARMFUL = {
    starts_as_none: None,
    scales_by_a_count: 1,
    acts_on_the_hundredth_call: 0,
    toggles: False,
    differs_at_first: True,
    keeps_a_history: [],
    remembers_its_first_input: {},
    steps_an_array: np.ones(1),
}


@pytest.mark.parametrize("forward", HARMFUL)
def test_what_could_alter_a_later_call_is_refused(forward):
    model = Model(forward, held=copy.deepcopy(HARMFUL[forward]))
    with pytest.raises(EtBackendError, match=r"'held.*a later call may depend"):
        etbackend.lower(model, (X,))
    assert model.held == HARMFUL[forward]


def test_so_are_iterators_and_pythons_random_numbers():
    models = [
        Model(lambda m, x: x * next(m.held), held=itertools.count(1)),
        Model(lambda m, x: x * m.held.random(), held=random.Random(0)),
        Model(lambda m, x: x * random.random()),
    ]
    for model in models:
        with pytest.raises(EtBackendError, match="later call"):
            etbackend.lower(model, (X,))


def test_so_is_a_change_that_only_another_method_reads():
    class Two(nn.Module):
        count = 0

        def step(self, x):
            self.count += 1
            return x + 1

        def scale(self, x):
            return x * self.count

    etbackend.lower(Two(), {"step": (X,)})
    with pytest.raises(EtBackendError, match=r"step\(\).*'count'"):
        etbackend.lower(Two(), {"step": (X,), "scale": (X,)})


def counts(m, x):
    m.held += 1
    return x * 2


def logs(m, x):
    m.held.append(x.sum())
    return x * 2


def keeps_its_last_result(m, x):
    m.held = x.sum()
    return m.held * 2


def makes_a_table_once(m, x):
    if m.held is None:
        m.held = torch.arange(4.0).cos()
    return x * m.held


HARMLESS = {counts: 0, logs: [], keeps_its_last_result: None, makes_a_table_once: None}


@pytest.mark.parametrize("forward", HARMLESS)
def test_what_cannot_is_undone_without_a_word(forward):
    model = Model(forward, held=copy.deepcopy(HARMLESS[forward]))
    lowered = etbackend.lower(model, (X,))
    assert model.held == HARMLESS[forward]
    assert_runs_like(model, lowered, (X,), (X + 1,))


def test_a_tensor_that_is_never_read_is_no_state_whatever_its_shape():
    model = Model(keeps_its_last_result, held=X * 1)
    assert "held" not in host_tensors(etbackend.lower(model, (X,)))
