from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from executorch.exir import to_edge
from quantization.any_chip import npu
from support import ROUTES, Model, assert_runs_like, host_tensors, load, lower_by, owned
from torch import nn

import etbackend
from etbackend import EtBackendError
from etbackend.numerics import decibels

X = torch.randn(4)
CALLS = [(X,), (X * 2,), (X + 1,)]


def lower(model, **options):
    return etbackend.lower(model, (X,), SamplePartitioner(**options))


def swap(m, x):
    old = m.a
    m.a, m.b = m.b + x, m.a
    return old, m.b * 2


def in_a_list(m, x):
    m.cache[0].add_(x)
    m.cache[1] = m.cache[1] + m.cache[0]
    return m.cache[1] * 2


def position(m, x):
    m.step += 1
    index = m.step.item()
    torch._check(index >= 0)
    torch._check(index < 4)
    return x.narrow(0, index, 1) * 2


def both_from_one(m, x):
    m.a.copy_(value := x * m.b + 1)
    m.b.copy_(value)
    return x * m.a


def recur(m, x):
    m.hidden = m.cell(x, m.hidden)
    return m.hidden[0]


def remember(m, x):
    m.history.append(x * 2)
    return m.history[0] + m.history[1]


def through_a_lambda(model):
    model.function = lambda m, x: swap(model, x)
    return model


@dataclass(slots=True)
class Slotted:
    a: torch.Tensor
    b: torch.Tensor


ZEROS = torch.zeros(4)
MODELS = {
    "plain swap": lambda: Model(swap, a=torch.ones(4), b=torch.randn(4)),
    "buffer swap": lambda: Model(swap, a=nn.Buffer(torch.ones(4)), b=nn.Buffer(torch.randn(4))),
    "one start for two": lambda: Model(swap, a=ZEROS, b=ZEROS),
    "list": lambda: Model(in_a_list, cache=[torch.ones(4), torch.zeros(4)]),
    "object": lambda: Model(lambda m, x: accumulate(m.box, x), box=SimpleNamespace(total=X * 3)),
    "named meta": lambda: Model(lambda m, x: m.meta["h"].add_(x) * 2, meta={"h": X * 3}),
    "tuple": lambda: Model(recur, cell=nn.LSTMCell(4, 4), hidden=(ZEROS, ZEROS)),
    "deque": lambda: Model(remember, history=deque([X, X * 3], maxlen=2)),
    "slots": lambda: Model(lambda m, x: swap(m.box, x), box=Slotted(X * 2, X * 3)),
    "lambda": lambda: through_a_lambda(Model(None, a=X * 2, b=nn.Buffer(X * 3))),
    "unregistered module": lambda: Model(lambda m, x: m.box[0](x), box=[Model(swap, a=X, b=-X)]),
    "position": lambda: Model(position, step=torch.tensor(0)),
    "one value for two": lambda: Model(both_from_one, a=torch.ones(4), b=nn.Buffer(torch.ones(4))),
}


@pytest.mark.parametrize("name", MODELS)
def test_state_that_export_alone_gets_wrong(name):
    # The model runs after it was lowered, so this also shows that lowering left it as it was.
    lowered = lower(model := MODELS[name]())
    assert etbackend.compare(model, lowered, CALLS)
    assert_runs_like(model, lowered, *CALLS)


def accumulate(m, x):
    m.total.add_(x)
    return m.total * 2


@pytest.mark.parametrize("route", ROUTES)
def test_a_mutated_parameter(route):
    model = Model(accumulate, total=nn.Parameter(torch.ones(4), requires_grad=False))
    assert_runs_like(model, lower_by(route, model, (X,), SamplePartitioner()), *CALLS)


@pytest.mark.parametrize("route", ROUTES)
def test_a_backend_can_own_state(route):
    model = Model(accumulate, total=nn.Buffer(torch.randn(4)))
    lowered = lower_by(route, model, (X,), SamplePartitioner(own_state=True))
    assert (owned(lowered)[0][-1], host_tensors(lowered)) == ("total", [])
    assert_runs_like(model, lowered, *CALLS)


@pytest.mark.parametrize("own_state", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_an_empty_cache_adds_nothing_to_the_file(route, own_state):
    model = Model(accumulate, total=nn.Buffer(torch.zeros(1 << 16, 4)))
    lowered = lower_by(route, model, (X,), SamplePartitioner(own_state=own_state))
    assert len(lowered.to_executorch().buffer) < 8192


def test_what_cannot_be_state_is_named():
    def grow(m, x):
        m.seen = torch.cat([m.seen, x])
        return m.seen.sum()

    outside = torch.zeros(4)
    with pytest.raises(EtBackendError, match=r"rebinds 'seen' from float32\[4\] to float32\[8\]"):
        lower(Model(grow, seen=torch.ones(4)))
    with pytest.raises(EtBackendError, match="Make that tensor a buffer or an attribute"):
        program = torch.export.export(Model(lambda m, x: outside.add_(x) * 2), (X,))
        etbackend.lower(program, None, SamplePartitioner())


def test_state_that_cannot_be_seen_is_not_lost_silently():
    def behind_its_back(m, x):
        m.total.data = m.total + x
        return m.total * 2

    with pytest.raises(EtBackendError, match=r"assignment to total\.data"):
        lower(Model(behind_its_back, total=nn.Buffer(X * 1)))
    memory = torch.zeros(2, 4)
    models = {"a": Model(accumulate, total=memory[0]), "b": Model(lambda m, x: x * m.t, t=memory)}
    with pytest.raises(EtBackendError, match=r"'total'.*shares memory with 't'"):
        etbackend.lower(models, (X,))


def test_state_keeps_its_layout():
    def latest(m, x):
        m.total = x * 2 + m.total
        return m.total.sum()

    image = torch.randn(1, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    model = Model(latest, total=torch.ones(1, 3, 2, 2))
    assert_runs_like(model, etbackend.lower(model, (image,), SamplePartitioner()), *[(image,)] * 2)


def test_a_method_that_calls_the_model_gets_its_hooks_once():
    class Twice(nn.Linear):
        def twice(self, x):
            return self(self(x))

    model = Twice(4, 4)
    model.register_forward_hook(lambda module, args, result: result + 1)
    program = load(etbackend.lower(model, {"forward": (X,), "twice": (X,)}, SamplePartitioner()))
    torch.testing.assert_close((program(X), program["twice"](X)), (model(X), model.twice(X)))


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.total = torch.ones(4)

    def write(self, x):
        self.total = self.total + self.layer(x)
        return self.total.sum()

    def read(self, x):
        return (self.layer(x).exp() + 1).sin() * self.total


def shared(lowered):
    return lowered.to_executorch(shared_arenas=True).buffer


def test_shared_state_is_refused_unless_the_application_shares_its_arenas(tmp_path):
    lowered = etbackend.lower(Memory(), {"write": (X,), "read": (X,)})
    for serialize in (lowered.to_executorch, lambda: etbackend.save(lowered, tmp_path / "m.pte")):
        with pytest.raises(EtBackendError, match=r"'total'.*shared_arenas=True"):
            serialize()
    assert not list(tmp_path.iterdir())


class Cached(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer, self.cache = nn.Linear(4, 4), kind(torch.zeros(2, 4))

    def write(self, x):
        self.cache.copy_(self.layer(x))
        return x + x

    def add(self, x):
        return self.cache.add_(self.layer(x)) * 2

    def read(self, x):
        return self.layer(x) + self.cache


@pytest.mark.parametrize("kind", [nn.Buffer, torch.clone])
def test_methods_that_are_quantized_one_by_one_share_their_state(kind):
    model, x = Cached(kind).eval(), torch.randn(2, 4)
    programs = {
        name: etbackend.quantize(getattr(model, name), (x,), npu(), calibration=[(3 * x,), (x,)])
        for name in ("write", "add", "read")
    }
    with pytest.raises(EtBackendError, match=r"'read' only reads it.*a dict of both"):
        etbackend.lower(programs)
    del programs["read"]
    program = load(shared(etbackend.lower(programs)))
    program["write"](x), model.write(x)
    assert decibels(program["add"](x), model.add(x)) > 20


@pytest.mark.parametrize("how", ["save", "data_path", "to_executorch"])
def test_methods_share_state_and_weights(how, tmp_path):
    model, args = Memory(), {"write": (X,), "read": (X,)}
    lowered = etbackend.lower(model, args, SamplePartitioner(["sin"], own_state=True))
    program = load(pte := shared(lowered))
    if how != "to_executorch":
        data_path = tmp_path / "m.ptd" if how == "data_path" else None
        etbackend.save(lowered, tmp_path / "m.pte", data_path=data_path, shared_arenas=True)
        program = etbackend.runtime.load(tmp_path / "m.pte", data_path=data_path)
    for name in ("read", "write", "read", "write", "write", "read"):
        torch.testing.assert_close(program[name](X), getattr(model, name)(X))
    stored = b"".join(f.read_bytes() for f in tmp_path.iterdir()) or pte
    assert stored.count(model.layer.weight.detach().numpy().tobytes()) == 1


@pytest.mark.parametrize("route", ["lower", "to_edge_transform_and_lower"])
def test_a_mutated_buffer_that_two_modules_share(route):
    total = nn.Buffer(torch.randn(4))
    writer, reader = Model(accumulate, total=total), Model(lambda m, x: x * m.total, total=total)
    model = Model(lambda m, x: m.writer(m.reader(x)) + m.reader(x), writer=writer, reader=reader)
    lowered = lower_by(route, model, (X,), SamplePartitioner())
    assert len(host_tensors(lowered)) == 1
    assert_runs_like(model, lowered, *CALLS)


def through_the_buffer(m, x):
    m.total.add_(x)
    return m.all[0] * 2


def through_the_list(m, x):
    m.all[0].add_(x)
    return m.total * 2


def rebinding_the_buffer(m, x):
    m.total = m.total + x
    return m.total * m.all[0]


def rebinding_the_item(m, x):
    m.all[0] = m.all[0] + x
    return m.total * m.all[0]


@pytest.mark.parametrize(
    "forward", [through_the_buffer, through_the_list, rebinding_the_buffer, rebinding_the_item]
)
def test_a_buffer_that_is_also_in_a_list(forward):
    model = Model(forward, total=nn.Buffer(torch.randn(4)))
    model.all = [model.total]
    assert_runs_like(model, lower(model), *CALLS)


def test_state_that_is_a_view_of_an_unread_buffer():
    model = Model(accumulate, base=nn.Buffer(torch.randn(6)))
    model.total = model.base[1:5]
    assert_runs_like(model, lower(model), *CALLS)


def test_state_is_matched_by_tensor_and_not_by_name(tmp_path):
    first = Model(accumulate, total=nn.Buffer(torch.ones(4)))
    models = {
        "first": first,
        "wrapped": Model(lambda m, x: m.inner(x), inner=first),
        "unrelated": Model(accumulate, total=nn.Buffer(torch.ones(4))),
    }
    programs = {name: torch.export.export(model, (X,)) for name, model in models.items()}
    with pytest.raises(EtBackendError, match="disagree on which tensor"):
        etbackend.save(to_edge(programs), tmp_path / "m.pte")
    program = load(shared(etbackend.lower(models, (X,), SamplePartitioner())))
    for name in [*models, *models]:
        torch.testing.assert_close(program[name](X), models[name](X))
