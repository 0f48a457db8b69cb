"""The class that a backend's author subclasses, and what its `compile` can return."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from etbackend.backend import code
from etbackend.backend.declarations import Unsupported
from etbackend.backend.graph import Graph, Node
from etbackend.backend.operators import Operator
from etbackend.backend.rules import Rules
from etbackend.backend.weights import Weights
from etbackend.errors import EtBackendError

Executor = Callable[..., Tensor | Sequence[Tensor]]
"""Runs one delegate: takes its inputs in call order, and returns its outputs in order."""


@dataclass(frozen=True)
class Compiled:
    """A blob, and what else the compiler has to tell. Only the blob goes into the `.pte`."""

    blob: bytes
    source_map: Mapping[str, Sequence[Node]] | Mapping[int, Sequence[Node]] | None = None
    """For each event that the runtime reports, by name or by number, the nodes that it computes.

    By default each node is one event, under its `label`.
    """
    artifacts: Mapping[str, bytes | str] = field(default_factory=dict)
    """Files for people, such as a listing, by file name. `save(artifacts=)` writes them."""


class Backend:
    """Says which operators a target runs, compiles them, and optionally runs the result.

    Declare operators with `@op` and `@pattern`, and implement `compile`. Implement `load` as well
    to run in ExecuTorch's runtime without C++.
    """

    id: str = "Backend"
    """The name under which the runtime finds it. Defaults to the class name."""
    version: str = ""
    """That of the compiler behind it. A cache reuses only what the same version compiled."""
    legalize: bool = False
    """Whether the operators that it refuses are rewritten into ones that it accepts."""
    lossy_rules: Sequence[str] = ()
    """The names of the built-in rules that may then be used, though they lose precision."""
    channels_last: bool = False
    """Whether convolution and pooling arrive in NHWC, with OHWI weights."""
    channels_last_operators: Sequence[Operator] = ()
    """Further operators whose first operand and results then arrive in NHWC, such as a resize."""
    depthwise_layout: str = "OHWI"
    """The order in which a depthwise convolution's weight then arrives: this one, or "IHWO"."""
    owns_state: bool = False
    """Whether a delegate keeps the mutated buffers that only it uses. See `Graph.state`."""
    shares_state: bool | None = None
    """Whether its runtime keeps the buffers that several methods use. By default, `owns_state`.

    To a delegate they are inputs and outputs. Its runtime must be Python's or the C++ SDK's.
    """
    passes: Sequence[Callable[..., Any]] = ()
    """ExecuTorch passes to run on each partition before `compile`."""
    native_sources: Sequence[Path] = ()
    """The C++ runtime, for `register(backend, native=True)`."""

    _rules: ClassVar[Rules]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "id" not in vars(cls):
            cls.id = cls.__name__
        cls._rules = Rules(cls)
        if cls.cache_key is not Backend.cache_key:
            code.hashes(cls)  # Before its files can be edited.

    def partition_fits(self, partition: Graph) -> bool | Unsupported:
        """Say whether the chip has room for a partition. One that does not fit is split.

        It is asked often, about many parts of the graph, and without the weights' `data`.
        """
        return True

    def compile(self, graph: Graph) -> bytes | Compiled | Unsupported:
        """Return the bytes that the runtime will be given for this partition, or a refusal."""
        raise EtBackendError(f"{type(self).__name__} cannot compile. Implement compile(graph).")

    def cache_key(self) -> object:
        """Return all that decides what `compile` writes, but for the graph and the Python source.

        A cache needs it. Give plain values. A `Path` stands for its contents.
        """
        return None

    def load(self, blob: bytes, weights: Weights) -> Executor:
        """Return a function that runs what `compile` wrote. Called once for each delegate.

        Add a third parameter to be given a `LoadContext`, with the compile specs and the options.
        """
        raise EtBackendError(
            f"{type(self).__name__} has no Python runtime. Implement load(blob, weights), "
            "or register it with native=True."
        )

    def emit(self, node: Node, *args: Any, **kwargs: Any) -> Any:
        """Call the method declared for `node`, with the node and any further arguments."""
        return getattr(self, self._rules.emitter(node))(node, *args, **kwargs)


Backend._rules = Rules(Backend)


def rules(backend: Backend) -> Rules:
    return backend._rules


def instance(backend: object) -> Backend:
    """Return `backend` if it is one, and otherwise say what to pass."""
    if isinstance(backend, Backend):
        return backend
    if isinstance(backend, type) and issubclass(backend, Backend):
        raise EtBackendError(f"Pass an instance, {backend.__name__}(), rather than the class.")
    raise EtBackendError(f"Expected an etbackend.Backend, not {backend!r}.")
