"""Find the named tensor that an anonymous one came from."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn
from torch.fx import GraphModule, Node

from etbackend._ir.attributes import named_tensors
from etbackend._ir.quantization import is_dequantize
from etbackend.fx.attributes import tensor_reads
from etbackend.fx.matching import Fingerprint, has_values, same_values
from etbackend.fx.quantized import apply_to, dequantizers, stored
from etbackend.fx.retracing import constant_expressions

GENERATED = re.compile(
    r"(_(param|tensor|prop_tensor|lifted_tensor)_constant|_frozen_param|lifted_tensor_)[\d_]+$"
)
COPY = re.compile(r"(_copy_\d+)+$")


@dataclass(frozen=True)
class Source:
    """A tensor's name in the model, and what was done to it: "", "_quantized" or "_folded"."""

    name: str
    suffix: str = ""


class SourceFinder:
    """Matches a graph module's tensors to named ones: by identity, metadata and value."""

    def __init__(self, module: GraphModule, model: nn.Module | None) -> None:
        self._module, self._model = module, model
        self._reads = tensor_reads(module)
        self._own = named_tensors(module)
        named = self._own if model is None else named_tensors(model)
        # Tracers store the constants that they make up on the model itself.
        self._named = {name: t for name, t in named.items() if not GENERATED.match(name)}
        self._first: dict[int, str] = {}
        for name, tensor in self._named.items():
            self._first.setdefault(id(tensor), name)
        # The graph module's own float weights count too: they may have had a batch norm folded in.
        kept = [(name, tensor) for name, tensor in self._own.items() if not self.is_lost(name)]
        pool = {id(t): (self._canonical(name), t) for name, t in [*kept, *self._named.items()]}
        self._pool = [(name, tensor) for name, tensor in pool.values() if has_values(tensor)]

    def is_lost(self, target: str) -> bool:
        """Whether `target` is neither a name that the user gave nor one derived from such."""
        if target in self._named:
            return False
        if self._model is None or GENERATED.match(target) or COPY.search(target):
            return True
        stems = (target[: cut.start()] for cut in re.finditer("_", target))
        return not any(stem in self._named for stem in stems)

    def find(self, target: str) -> Source | None:
        """Return where the tensor at `target` came from, or None if that is not certain."""
        tensor = self._own[target]
        if id(tensor) in self._first:
            return Source(self._first[id(tensor)])
        if target in self._named:
            return Source(self._canonical(target))
        if not self.is_lost(target) or not has_values(tensor):
            return None
        dequantize = next(iter(dequantizers(self._reads[target])), None)
        if dequantize is None or tensor.is_floating_point():
            return self._find_exact(target, tensor)
        if name := self._from_annotation(target):
            return Source(name, "_quantized")
        values = apply_to(self._module, dequantize, tensor)
        step = (apply_to(self._module, dequantize, tensor ^ 1) - values).abs()
        clipped = (tensor == tensor.min()) | (tensor == tensor.max())
        fingerprint = Fingerprint(values, step + clipped * values.abs() / 3)
        name = self._match(target, fingerprint) or self._from_expression(target, fingerprint)
        return Source(name, "_quantized") if name else None

    def _find_exact(self, target: str, tensor: Tensor) -> Source | None:
        # A view, such as the transpose that a tracer computed on the spot, shares its storage.
        address = tensor.untyped_storage().data_ptr()
        aliases = [(n, t) for n, t in self._pool if t.untyped_storage().data_ptr() == address]
        fingerprint = Fingerprint(tensor)
        equal = [name for name, other in aliases or self._pool if same_values(tensor, other)]
        if not (aliases or fingerprint.distinctive or COPY.search(target)):
            # Equal to a tensor that the graph already reads, zeros or a scalar are a coincidence.
            equal = [name for name in equal if not self._is_taken(name)]
        if name := self._choose(target, equal):
            return Source(name)
        if equal:
            return None
        name = aliases[0][0] if len(aliases) == 1 else self._match(target, fingerprint)
        name = name or self._from_expression(target, fingerprint)
        return Source(name, "_folded") if name else None

    def _match(self, target: str, fingerprint: Fingerprint) -> str | None:
        names = [name for name, tensor in self._pool if fingerprint.is_all_of(tensor)]
        names = names or [name for name, tensor in self._pool if fingerprint.is_part_of(tensor)]
        if not fingerprint.distinctive:
            names = [name for name in names if self._affinity(target, name)]
        return self._choose(target, names)

    def _from_annotation(self, target: str) -> str | None:
        """Name the weight that the quantizer annotated, which conversion may have deleted."""
        shape = self._own[target].shape
        for reader in self._readers(target):
            codes = [
                stored(self._module, n.args[0]) for n in reader.all_input_nodes if is_dequantize(n)
            ]
            if sum(tensor is not None and tensor.shape == shape for tensor in codes) > 1:
                return None
        names = {
            str(node.target)
            for node in self._annotated(target)
            if getattr(node.meta.get("val"), "shape", None) == shape
            and node.target not in self._reads
        }
        name = names.pop() if len(names) == 1 else None
        return None if name is None or GENERATED.match(name) else self._canonical(name)

    def _from_expression(self, target: str, fingerprint: Fingerprint) -> str | None:
        if "lifted_tensor" in target:  # A literal in `forward`.
            return None
        names = [
            self._canonical(name)
            for name, value in self._expressions
            if has_values(value) and fingerprint.is_all_of(value)
        ]
        return self._choose(target, names)

    @functools.cached_property
    def _expressions(self) -> list[tuple[str, Tensor]]:
        return [] if self._model is None else constant_expressions(self._module, self._model)

    def _choose(self, target: str, names: Iterable[str]) -> str | None:
        """Return the one name that the metadata favours, among tensors that look alike."""
        scores = {name: self._affinity(target, name) for name in names}
        best = [name for name, score in scores.items() if score == max(scores.values())]
        return best[0] if len(best) == 1 else None

    def _affinity(self, target: str, name: str) -> int:
        flat = re.sub(r"\W", "_", name).lower()
        copied = COPY.sub("", target).replace(".", "_").lower()
        if copied in (flat, f"p_{flat}", f"b_{flat}", f"c_{flat}"):
            return 3
        if any(self._canonical(str(node.target)) == name for node in self._annotated(target)):
            return 2
        for node in [*self._reads[target], *self._readers(target)]:
            stack = list(node.meta.get("nn_module_stack", {}).values())
            if stack and stack[-1][0] == name.rpartition(".")[0]:
                return 1
        return 0

    def _readers(self, target: str) -> list[Node]:
        users = [user for node in self._reads[target] for user in node.users]
        return [reader for u in users for reader in (u.users if is_dequantize(u) else [u])]

    def _annotated(self, target: str) -> list[Node]:
        """Return the `get_attr` nodes that the readers had when the quantizer annotated them."""
        annotations = [node.meta.get("quantization_annotation") for node in self._readers(target)]
        inputs = [node for a in annotations for node in getattr(a, "input_qspec_map", None) or ()]
        return [node for node in inputs if getattr(node, "op", None) == "get_attr"]

    def _canonical(self, name: str) -> str:
        return self._first[id(self._named[name])] if name in self._named else name

    def _is_taken(self, name: str) -> bool:
        tensor = self._named.get(name)
        return name in self._reads or any(self._own.get(t) is tensor for t in self._reads)
