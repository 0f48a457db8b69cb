"""The calibration data: checking it, running it, and finding the tensors that no scale can hold."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend import _progress, _text
from etbackend._compat import pytree
from etbackend._ir import graphs, meta, programs
from etbackend.errors import EtBackendError, summary

Call = tuple[tuple[Any, ...], dict[str, Any]]
"""Positional and keyword inputs."""

_MASK = -9_000  # The mildest mask in use is -10,000, to which scores are added.
_DWARFED = 100  # How far such a mask is below all else in its tensor.
_HUGE = 1e30


def calls_in(calibration: Iterable[Any], example: Call, program: ExportedProgram) -> list[Call]:
    """Return each sample as a call. A larger batch than the program's becomes several."""
    if isinstance(calibration, Tensor | str | Mapping) or not isinstance(calibration, Iterable):
        raise EtBackendError(
            f"`calibration` is a {type(calibration).__name__}. Give an iterable of argument "
            "tuples, such as [(x,) for x in samples]."
        )
    wanted = [node.meta.get("val") for node in programs.user_inputs(program)]
    calls: list[Call] = []
    for number, sample in enumerate(calibration):
        _progress.report(f"reading sample {number + 1}")
        leaves, structure = pytree.tree_flatten(_call(sample, example, number))
        leaves = [x.detach().clone() if isinstance(x, Tensor) else x for x in leaves]
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor) and (leaf.isnan().any() or leaf.eq(math.inf).any()):
                raise EtBackendError(
                    f"Input {index} of calibration sample {number} has NaN or infinity in it, "
                    "which would spoil every scale. Leave the sample out, or fix what made it."
                )
        calls += [structure.unflatten(batch) for batch in _batches(leaves, wanted, number)]
    if not calls:
        raise EtBackendError(
            "`calibration` is empty, so no scale can be chosen. Give some typical inputs, as "
            "[(x,) for x in samples]. A generator is empty once it has been used."
        )
    return calls


def run(function: Callable[..., Any], calls: Sequence[Call], doing: str) -> Any:
    """Make every call, on copies of its inputs. Return the results of the first."""
    first = None
    for number, call in enumerate(calls):
        _progress.report(f"{doing} {number + 1} of {len(calls)}")
        args, kwargs = pytree.tree_map_only(Tensor, Tensor.clone, call)
        try:
            with torch.no_grad():
                results = function(*args, **kwargs)
        except Exception as error:
            raise EtBackendError(
                f"The model fails on calibration call {number} ({summary(error)}). Give inputs "
                "that it can run."
            ) from error
        first = first if number else pytree.tree_map_only(Tensor, Tensor.clone, results)
    return first


class Ranges(fx.Interpreter):
    """Runs a module, and notes the tensors that have a mask in them, or no numbers at all."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._unfit: set[fx.Node] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*pytree.tree_leaves((args, kwargs)), enable_io_processing=False)

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        if isinstance(value, Tensor) and value.is_floating_point() and value.numel():
            low, high = map(float, value.aminmax())
            is_masked = low < _MASK and -low > _DWARFED * high
            if (is_masked or not high < _HUGE) and not _pads_for_a_maximum(n):
                self._unfit.add(n)
        return value

    def unfit(self) -> dict[str, str]:
        """Return the chosen operators that would round such a tensor, each with the reason."""
        reason = "a tensor of its has a mask, infinity or NaN in it, which no scale can hold"
        found = {}
        for node in graphs.operators(self.module):  # type: ignore[arg-type]
            chosen, name = node.meta.get(meta.CHOSEN), meta.quantized_as(node)
            tensors = [*node.all_input_nodes, *graphs.tensor_results(node)]
            if name and chosen and chosen.scheme.activations and self._unfit.intersection(tensors):
                found[name] = reason
        return found


def _pads_for_a_maximum(node: fx.Node) -> bool:
    """The least integer does as well there as minus infinity."""
    is_pad = (
        graphs.family(node) == "constant_pad_nd"
        and graphs.arguments(node).get("value") == -math.inf
    )
    return is_pad and all(graphs.family(user).startswith("max_pool") for user in node.users)


def _call(sample: Any, example: Call, number: int) -> Call:
    args, kwargs = example
    if isinstance(sample, Mapping):
        call: Call = (), {key: sample.get(key, value) for key, value in kwargs.items()}
        is_alike = not args and sample.keys() <= kwargs.keys()
    else:
        call = tuple(sample) if isinstance(sample, tuple | list) else (sample,), kwargs
        is_alike = pytree.tree_structure(call[0]) == pytree.tree_structure(args)
    if not is_alike:
        keywords = f", or a dict of {', '.join(kwargs)}" if kwargs and not args else ""
        raise EtBackendError(
            f"Calibration sample {number} is not like the example inputs. Give a tuple of "
            f"{_text.count(len(args), 'input')}{keywords}, without any labels."
        )
    return call


def _batches(leaves: list[Any], wanted: Sequence[Any], number: int) -> Iterator[list[Any]]:
    counts = set()
    for index, (leaf, val) in enumerate(zip(leaves, wanted, strict=True)):
        if isinstance(val, Tensor):
            counts.add(count := _count(leaf, val))
            if not count or len(counts - {1}) > 1:
                is_tensor = isinstance(leaf, Tensor)
                kind = _text.signature(leaf.dtype, leaf.shape) if is_tensor else type(leaf).__name__
                raise EtBackendError(
                    f"Input {index} of calibration sample {number} is a {kind}, and the example is "
                    f"a {_text.signature(val.dtype, val.shape)}. Give samples like the example, "
                    "or export with dynamic_shapes."
                )
    for part in range(max(counts, default=1)):
        yield [
            leaf.chunk(max(counts))[part]
            if isinstance(val, Tensor) and _count(leaf, val) > 1
            else leaf
            for leaf, val in zip(leaves, wanted, strict=True)
        ]


def _count(given: Any, val: Tensor) -> int:
    """Return how many of the program's batches a tensor holds, or 0 if it does not fit."""
    if not isinstance(given, Tensor) or (given.dtype, given.dim()) != (val.dtype, val.dim()):
        return 0
    fits = [
        not isinstance(size, int) or size == own
        for size, own in zip(val.shape, given.shape, strict=True)
    ]
    if all(fits):
        return 1
    is_larger = all(fits[1:]) and val.shape[0] and given.shape[0] % val.shape[0] == 0
    return given.shape[0] // val.shape[0] if is_larger else 0
