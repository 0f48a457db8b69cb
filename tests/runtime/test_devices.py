"""A Python runtime's compile specs, options, hardware and versions."""

import functools

import pytest
import torch
from executorch.runtime import Runtime
from support import Model

import etbackend
from etbackend import AutoTagPartitioner, Backend, EtBackendError, Unsupported, op
from etbackend.backend import LoadContext, RuntimeOptions, hardware_check
from etbackend.errors import IncompatibleBlobError, UnavailableError
from etbackend.runtime import get_options, load, register, set_options
from etbackend.sample import SampleBackend
from etbackend.serialization import format

X = torch.randn(3)
ID = "Scripted"  # A process has room for 16 ids, so tests share them.
DEFAULTS = {"gain": 1, "mode": "fast", "verbose": False}
STOCK = Runtime.get()


class Plain(Backend):
    id = ID

    @op("neg")
    def negate(self, node): ...

    def compile(self, graph):
        return b"neg"

    def load(self, blob, weights):
        return torch.neg


class Chip(Plain):
    id = ID
    settings = RuntimeOptions(**DEFAULTS)

    def __init__(self, answer=lambda: True):
        self.answer = answer

    @hardware_check
    def find(self):
        return self.answer()

    def load(self, blob, weights, context):
        self.context = context
        return lambda x: -x * context.options["gain"]


@pytest.fixture(scope="module")
def pte():
    partitioner = AutoTagPartitioner(Plain(), compile_specs={"target": b"a\0b", "blank": b""})
    return etbackend.lower(Model(lambda m, x: -x), (X,), partitioner).to_executorch().buffer


@pytest.fixture(autouse=True)
def chip():
    register(chip := Chip())
    yield chip
    register(Chip())
    set_options(ID, DEFAULTS)


def test_load_gets_the_compile_specs_and_the_options(pte, chip):
    first = load(pte)
    assert chip.context == LoadContext({"target": b"a\0b", "blank": b""}, DEFAULTS)
    set_options(chip, {"gain": 2, "mode": "é"})
    second, third = load(pte), load(pte, options={ID: {"gain": -3, "verbose": True}})
    assert chip.context.options == {"gain": -3, "mode": "é", "verbose": True}
    assert get_options(ID) == {"gain": 2, "mode": "é", "verbose": False}
    torch.testing.assert_close([first(X), second(X), third(X)], [-X, -2 * X, 3 * X])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"gian": 2}, "no option 'gian'. Did you mean 'gain'"),
        ({"gain": True}, "cannot be True. Give it a value of type int"),
        ({"verbose": 1}, "of type bool"),
        ({"gain": 1 << 31}, "an int of 32 bits"),
        ({"mode": "é" * 128}, "at most 255 bytes"),
        ({"mode": "a\0"}, "without a zero"),
    ],
)
def test_a_bad_option_is_an_error_and_changes_nothing(pte, given, message):
    given = {"mode": "slow", **given}
    with pytest.raises(EtBackendError, match=message):
        set_options(ID, given)
    with pytest.raises(EtBackendError, match=message):
        load(pte, options={ID: given})
    assert get_options(ID) == DEFAULTS


def test_other_mistakes_with_options_are_named(pte):
    for mistake, message in [
        (lambda: load(pte, options={"Scriptd": {}}), "Did you mean 'Scripted'"),
        (lambda: load(pte, options={"gain": 2}), r"Give options as \{backend id"),
        (lambda: load(pte, options={ID: 2}), "must be a dict"),
        (lambda: load(pte, options=["gain"]), "must be a dict"),
        (lambda: set_options("XnnpackBackend", {}), "No etbackend.Backend is registered"),
        (lambda: RuntimeOptions(scale=0.5), "cannot carry 0.5"),
        (lambda: RuntimeOptions(**{"k" * 64: 1}), "Use 1 to 63 bytes"),
    ]:
        with pytest.raises(EtBackendError, match=message):
            mistake()


@pytest.mark.skipif(
    not hasattr(STOCK.backend_registry, "set_option"), reason="1.5's bindings have no options."
)
def test_executorchs_own_calls_reach_the_options(pte, chip):
    backends = STOCK.backend_registry
    backends.set_option(ID, {"gain": 2, "mode": "slow"})
    STOCK.load_program(pte, backend_options={ID: {"gain": 5}}).load_method("forward")
    assert chip.context.options == {"gain": 5, "mode": "slow", "verbose": False}
    for bad in ({"verbose": True, "gian": 1}, {"verbose": True, "gain": "two"}):
        with pytest.raises(RuntimeError, match=r"0x:?12"):
            backends.set_option(ID, bad)
        with pytest.raises(RuntimeError, match=r"0x:?12"):
            STOCK.load_program(pte, backend_options={ID: bad}).load_method("forward")
    with pytest.raises(RuntimeError, match=r"0x:?12"):
        backends.get_option(ID, {"gian": 0})
    assert backends.get_option(ID, DEFAULTS) == {"gain": 2, "mode": "slow", "verbose": False}
    register(Plain())
    with pytest.raises(RuntimeError, match=r"0x:?12"):
        backends.set_option(ID, {"gain": 2})


def supplying_a_driver(method):
    @functools.wraps(method)
    def wrapper(self, blob, weights):
        return method(self, blob, weights, "mine")

    return wrapper


@pytest.mark.parametrize(
    ("method", "wanted"),
    [
        (lambda self, blob, weights, context="mine": self.note(context), str),
        (lambda self, *args, **kwargs: self.note(*args[2:], **kwargs), type(None)),
        (supplying_a_driver(lambda self, blob, weights, driver: self.note(driver)), str),
        (lambda self, blob, weights, *, anything: self.note(anything), LoadContext),
        (torch.no_grad()(lambda self, blob, weights, context: self.note(context)), LoadContext),
    ],
)
def test_only_a_load_that_asks_gets_the_context(pte, method, wanted):
    class Noting(Plain):
        id, load = ID, method

        def note(self, third=None):
            self.third = third
            return torch.neg

    register(backend := Noting())
    load(pte)
    assert type(backend.third) is wanted


def test_an_annotation_asks_too_and_a_subclass_adds_options(pte):
    class Typed(Chip):
        id = ID
        more = RuntimeOptions(cores=4, gain=7)

        def load(self, blob, weights, context: "LoadContext | None" = None):
            return super().load(blob, weights, context)

    register(backend := Typed())
    load(pte, options={ID: {"gain": 8}})
    assert backend.context.options == DEFAULTS | {"cores": 4, "gain": 8}


def test_a_backends_own_names_mean_nothing(pte):
    class Released(Plain):
        id = ID
        options = runtime_options = ("gain",)
        is_available = hardware_check = lambda self, operator: False

    set_options(ID, {"gain": 2})
    register(Released())
    torch.testing.assert_close(load(pte)(X), -X)
    assert get_options(ID) == {}
    with pytest.raises(EtBackendError, match="declares none"):
        load(pte, options={ID: {"gain": 2}})


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (lambda: Unsupported("there is no /dev/npu0"), "there is no /dev/npu0"),
        (lambda: False, r"Chip.find\(\) returned False"),
        (lambda: 1 / 0, "its check raised ZeroDivisionError"),
    ],
)
def test_absent_hardware(pte, chip, answer, reason):
    assert STOCK.backend_registry.is_available(ID)
    chip.answer = answer
    assert not STOCK.backend_registry.is_available(ID)
    with pytest.raises(UnavailableError, match=f"{ID} is not available here: {reason}"):
        load(pte)
    with pytest.raises(RuntimeError, match=r"0x:?20"):
        STOCK.load_program(pte).load_method("forward")
    assert not hasattr(chip, "context")


def test_a_newer_blob_gives_the_compatibility_code(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(format, "FIRST_VERSION", format.VERSION + 1)
        lowered = etbackend.lower(torch.nn.ReLU(), (X,), AutoTagPartitioner(SampleBackend()))
    register(SampleBackend())
    with pytest.raises(IncompatibleBlobError, match="format version 4"):
        load(lowered.to_executorch().buffer)
    with pytest.raises(RuntimeError, match=r"0x:?30"):
        STOCK.load_program(lowered.to_executorch().buffer).load_method("forward")


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, ValueError])
def test_any_other_exception_is_an_invalid_program(pte, chip, error):
    def failing(blob, weights):
        raise error

    chip.load = failing
    with pytest.raises(RuntimeError, match=r"0x:?23"):
        STOCK.load_program(pte).load_method("forward")
