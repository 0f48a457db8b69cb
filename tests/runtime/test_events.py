"""A Python runtime's events, read back by ExecuTorch's Inspector."""

import threading

import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from executorch.devtools import Inspector
from executorch.runtime import Runtime
from support import Model, load
from torch import nn

import etbackend
from etbackend import AutoTagPartitioner, EtBackendError
from etbackend.runtime import event
from etbackend.sample import SampleBackend

X = torch.randn(2, 4)


class Eventful(SampleBackend):
    id = "Scripted"  # A process has room for 16 ids, so tests share them.

    def __init__(self, executor=None):
        self.executor = executor

    def load(self, blob, weights):
        return self.executor


@pytest.fixture(scope="module")
def sine():
    lowered = etbackend.lower(Model(lambda m, x: x.sin()), (X,), AutoTagPartitioner(Eventful()))
    return lowered.to_executorch().buffer


def traced(pte, backend, folder, debug_buffer_size=1 << 16):
    etbackend.runtime.register(backend)
    program = Runtime.get().load_program(
        pte, enable_etdump=True, debug_buffer_size=debug_buffer_size
    )
    program.load_method("forward").execute((X,))
    dump, debug = str(folder / "dump"), str(folder / "debug") if debug_buffer_size else None
    program.write_etdump_result_to_file(dump, debug)
    blocks = Inspector(etdump_path=dump, debug_buffer_path=debug).event_blocks
    return [each for block in blocks for each in block.events if each.is_delegated_op]


@pytest.mark.parametrize("debug_buffer_size", [0, 1 << 16])
def test_the_sample_has_an_event_for_each_node(tmp_path, debug_buffer_size):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU())
    pte = etbackend.lower(model, (X,), SamplePartitioner()).to_executorch().buffer
    events = traced(pte, SampleBackend(), tmp_path, debug_buffer_size)
    assert [each.name for each in events] == ["0/aten_linear_default", "1/aten_relu_default"]
    assert all(each.perf_data.raw[0] > 0 for each in events)
    wanted = [[model[0](X)], [model(X)]] if debug_buffer_size else [[], []]
    torch.testing.assert_close([each.debug_data for each in events], wanted)


def test_events_nest_have_numbers_and_log_any_tensor(sine, tmp_path):
    def executor(x):
        with event(0) as outer, event("inner") as inner:
            inner.log(x.t(), x.bfloat16(), torch.complex(x, -x), x[0, 0] > 0, x[:0])
        outer.log(x.sin())
        return x.sin()

    events = traced(sine, Eventful(executor), tmp_path)
    inner, outer = ({e.delegate_debug_identifier: e for e in events}[id] for id in ("inner", 0))
    assert outer.perf_data.raw[0] > inner.perf_data.raw[0] > 0
    wanted = [X.t(), X.bfloat16().float(), torch.stack([X, -X], -1), X[0, 0] > 0, X[:0]]
    torch.testing.assert_close([inner.debug_data, outer.debug_data], [wanted, [X.sin()]])


def test_only_the_traced_call_on_its_own_thread_records(sine, tmp_path):
    kept = []

    def untraced(x):
        with event("untraced") as each:
            each.log(x)
        return x.sin()

    def executor(x):
        other(x)
        with event("traced") as each:
            for work in (untraced, each.log):
                (thread := threading.Thread(target=work, args=[x])).start()
                thread.join()
        kept.append(each)
        return x.sin()

    other = load(sine, Eventful(untraced))
    events = traced(sine, Eventful(executor), tmp_path)
    kept[0].log(X)  # Its tracer is gone.
    assert [(each.name, each.debug_data) for each in events] == [("traced", [])]


@pytest.mark.parametrize("id", [-1, 1 << 31, True, None, "", "a\0b"])
def test_a_bad_id_is_refused_even_when_nothing_traces(id):
    with pytest.raises(EtBackendError, match="An event cannot be called"):
        event(id)
