"""Cases made from a backend's schemes: each operator in each, and masks and state in each width."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import ExportedProgram

from etbackend._ir import graphs
from etbackend.backend.schemes import RESCALE, TABLE, Integers, Scheme, plain
from etbackend.named_backend import NamedBackend
from etbackend.quantization import quantize
from etbackend.target import Target, target_of
from etbackend.testing import declared, scheme_probes
from etbackend.testing.case import Builder, Case, Model, build_seeded
from etbackend.testing.declared import Declared
from etbackend.testing.probes import Probe, Probes, inputs_of, labels_of

_MOST_CALLS = 12  # Of an operator alone. Each pattern that starts with it adds one.
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "mish(x)": F.mish,
    "tanh(2 * x + 1)": lambda x: (2 * x + 1).tanh(),
    "exp(-x * x)": lambda x: (-x * x).exp(),
    "sin(3 * x)": lambda x: (3 * x).sin(),
}
# The bits, the size of a group or 0 for a whole row, and whether there are zero points.
_TORCHAO_FORMS = [(4, 32, False), (4, 0, False), (4, 64, True), (8, 0, False), (2, 32, False)]
_TORCHAO_LAYERS = ("aten.linear.default", "aten.embedding.default")


def cases(backend: NamedBackend) -> dict[str, Builder]:
    """Return them under such names as `linear/INT8`. That has the patterns that start with it."""
    every = [each for each in declared.every(backend.rules()) if each.scheme]
    target = target_of(backend.partitioner())
    found: dict[str, Builder] = {}
    for first in dict.fromkeys(Declared(each.ops[:1], each.scheme) for each in every):
        (op,), scheme = first
        assert scheme and target
        if op == RESCALE:
            found[str(first)] = functools.partial(_rescale, scheme)
        elif op == TABLE:
            found[str(first)] = functools.partial(_table, scheme)
        elif not scheme.as_given:
            chains = [each for each in every if each.ops[0] == op and each.scheme == scheme]
            found[str(first)] = functools.partial(_operator, chains, scheme, target)
        if op in _TORCHAO_LAYERS and not scheme.is_static:
            name = str(first) if scheme.as_given else f"{first}-torchao"
            found[name] = functools.partial(_torchao, op, scheme)
    widths: dict[Integers | None, Scheme] = {}
    for _, scheme in every:
        if scheme and scheme.is_static and not scheme.operand:
            widths.setdefault(scheme.activations, plain(scheme))
    for (group, build), scheme in itertools.product(_WHOLE_MODELS.items(), widths.values()):
        found[f"{group}/{declared.scheme_name(scheme)}"] = functools.partial(build, scheme)
    return {name: functools.partial(build_seeded, build) for name, build in found.items()}


def _operator(chains: Sequence[Declared], scheme: Scheme, target: Target) -> Case:
    most = [1 if each.ops[1:] else _MOST_CALLS for each in chains]
    taken = map(scheme_probes.taken, chains, itertools.repeat(target), most)
    return _calls_of(chains[0].ops[0], [probe for probes in taken for probe in probes], scheme)


def _calls_of(op: str, probes: Sequence[Probe], scheme: Scheme) -> Case:
    """Only lowering shows what `partition_fits` and the compiler refuse."""

    def cut_down(lowered: ExportedProgram) -> Case | None:
        units = declared.units(lowered)
        given = {graphs.module_path(nodes[0]) for each, nodes in units if each.ops[0] == op}
        smaller = {n: p.smaller() for n, p in enumerate(probes) if f"calls.{n}" not in given}
        if not any(smaller.values()):
            return None
        return _calls_of(op, [smaller.get(n) or probe for n, probe in enumerate(probes)], scheme)

    return replace(_quantizing(_case_of(probes), scheme), cut_down=cut_down)


def _table(scheme: Scheme) -> Case:
    x = torch.linspace(-3, 5, 1024).view(4, -1)
    probes = [Probe(label, _listing(f), [x]) for label, f in _FUNCTIONS.items()]
    return _quantizing(_case_of(probes), scheme)


def _rescale(scheme: Scheme) -> Case:
    """`quantize` places a rescale only where it must, so these are written out."""
    assert scheme.activations
    source, result = scheme.operand or scheme.activations, scheme.activations
    ops = torch.ops.quantized_decomposed

    def grid(integers: Integers, span: float) -> tuple[Any, ...]:
        steps = integers.max - integers.min
        zero_point = (
            integers.middle if integers.symmetric else integers.min + int(steps / (2 + span))
        )
        return span / steps, zero_point, integers.min, integers.max, integers.dtype

    def probe(span: float) -> Probe:
        before, after = grid(source, 1), grid(result, span)
        after = (*(scheme.fixed_output or after[:2]), *after[2:])

        def function(x: Tensor) -> list[Tensor]:
            rescaled = ops.quantize_per_tensor(ops.dequantize_per_tensor(x, *before), *after)
            return [ops.dequantize_per_tensor(rescaled, *after)]

        x = torch.randint(source.min, source.max + 1, (4, 256)).to(source.dtype)
        return Probe(f"a rescale to {span} times the range", function, [x])

    return _as_it_is(_case_of([probe(span) for span in (0.37, 1.01, 2.9)]))


def _torchao(op: str, scheme: Scheme) -> Case:
    """A form that the chip refuses runs on the host."""
    from torchao import quantization as ao

    is_linear = op == _TORCHAO_LAYERS[0]
    config = ao.IntxWeightOnlyConfig
    if scheme.dynamic and is_linear:
        config = ao.Int8DynamicActivationIntxWeightConfig
    forms = [(bits, size, shifted, False) for bits, size, shifted in _TORCHAO_FORMS]
    forms += [(*_TORCHAO_FORMS[0], True)] if is_linear else []
    layers, labels = nn.ModuleList(), []
    for bits, size, is_shifted, has_bias in forms:
        layers.append(nn.Linear(128, 24, has_bias) if is_linear else nn.Embedding(24, 128))
        groups = ao.PerGroup(size) if size else ao.PerAxis(0)
        mapping = ao.MappingType.ASYMMETRIC if is_shifted else ao.MappingType.SYMMETRIC
        ao.quantize_(
            layers[-1], config(getattr(torch, f"int{bits}"), groups, mapping), lambda *_: True
        )
        words = [f"{bits} bits", f"groups of {size or 128}", mapping.name.lower()]
        labels.append(f"torchao's {config.__name__}({', '.join(words)}){' with a bias' * has_bias}")
    model = Model(lambda m, x: [layer(x) for layer in m.layers], layers=layers)
    x = torch.randn(1, 5, 128) + 0.5 if is_linear else torch.tensor([[23, 0, 7, 7, 12]])
    return _as_it_is(Case(model, [(x,)], labels=tuple(labels)))


def _masks(scheme: Scheme) -> Case:
    """The masked scores are the largest, so a mask that leaks takes most of the weight."""

    def forward(m: Any, scores: Tensor, keep: Tensor) -> Tensor:
        return scores.masked_fill(~keep, -math.inf).softmax(-1)

    def call(kept: Sequence[int]) -> tuple[Tensor, Tensor]:
        keep = torch.arange(8) < torch.tensor(kept).view(1, -1, 1)
        return torch.randn(1, 4, 8) + 4 * ~keep, keep

    calls = [call([3, 1, 5, 8]), call([7, 2, 2, 6])]
    return _quantizing(Case(Model(forward), calls, labels=("a masked softmax",)), scheme)


def _state(scheme: Scheme) -> Case:
    def forward(m: Any, x: Tensor, position: Tensor) -> list[Tensor]:
        m.total.copy_(m.total + x)
        m.cache.index_copy_(0, position, x)
        return [m.total + x, m.cache + x]

    model = Model(forward, total=nn.Buffer(torch.ones(1, 8)), cache=nn.Buffer(torch.zeros(3, 8)))
    calls = [(torch.randn(1, 8) + 0.5, torch.tensor([position])) for position in (1, 2, 0)]
    return _quantizing(Case(model, calls, labels=("a running sum", "a cache")), scheme)


_WHOLE_MODELS = {"masks": _masks, "state": _state}


def _listing(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], list[Tensor]]:
    return lambda x: [function(x)]


def _case_of(probes: Sequence[Probe]) -> Case:
    return Case(Probes(probes), [inputs_of(probes)], labels=labels_of(probes))


def _quantizing(case: Case, scheme: Scheme) -> Case:
    def in_the_scheme(partitioner: Any) -> ExportedProgram:
        options: Any = {"calibration": case.calls, "prefer": plain(scheme), "goal": None}
        return quantize(case.model, case.calls[0], partitioner, **options)

    return replace(case, quantize=in_the_scheme)


def _as_it_is(case: Case) -> Case:
    return replace(case, quantize=lambda _: torch.export.export(case.model, case.calls[0]))
