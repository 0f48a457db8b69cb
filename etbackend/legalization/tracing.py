"""Runs a rule on fake tensors, and records the edge operators that it calls.

A call on known values is run at once, and a call on weights alone is noted as a recipe for a new
constant. Any other becomes a node, after it is decomposed as `to_edge` would.
"""

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_arg

from etbackend import _compat
from etbackend._compat import OpOverload, exir, fakes, pytree
from etbackend._ir import binding, constants, graphs, tensors, traits
from etbackend._ir.prelude import SMALL
from etbackend.backend.declarations import Unsupported
from etbackend.backend.operators import overload, spellings
from etbackend.legalization.calls import Call, Fact, Role
from etbackend.legalization.respelling import respelled
from etbackend.rewrites import BUILT_IN, tools
from etbackend.rewrites.rule import Declined, Rule, require
from etbackend.target import Rewriting

aten = torch.ops.aten
GROWS = "a rewrite would grow the weights"
_FEW = SMALL // 4  # Elements.
_COPIES = (aten.clone, aten.contiguous, aten.alias, aten.detach, aten.lift_fresh)
_VIEWS = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
_HAVE_RULES = {name for rule in BUILT_IN for name in rule.operators}


@dataclass(frozen=True, eq=False)
class Body:
    """What a rule does with one call. Its constants and sizes are placeholders too."""

    graph: fx.Graph
    inputs: tuple[fx.Node, ...]
    """One for each operand of the call."""
    results: tuple[fx.Node | None, ...]
    facts: Mapping[fx.Node, Fact]
    recipes: Mapping[fx.Node, tuple[OpOverload, Any, Any]]
    """How to compute each constant that comes from a weight."""

    @functools.cached_property
    def call(self) -> Callable[[fx.Node], Call]:
        return functools.cache(functools.partial(Call.of, facts=self.facts))


def trace(rewriting: Rewriting, mode: Any, allowance: int, rule: Rule, call: Call) -> Body:
    """Raise `Declined` if the rule does not apply.

    Args:
        mode: The fake mode of the graph that has the call.
        allowance: The most bytes that a constant made from nothing may have.
    """
    recorder = _Recorder(rewriting, mode, allowance)
    given = {node: recorder.add_input(node.meta["val"], f) for node, f in call.operands.items()}
    inputs = tuple(recorder.graph.nodes)
    arguments = {k: _as_lists(map_arg(v, given.__getitem__)) for k, v in call.arguments.items()}
    try:
        with fakes.forbidding_guards(mode), _compat.below_autograd(), recorder:
            found = rule.apply(call.op, arguments)
            if isinstance(found[0], Unsupported):
                raise Declined(f"{rule.name} declined it: {found[0].reason}")
            results = _checked(found, call)
    except fakes.GUARD_ERRORS:
        raise Declined(tools.DYNAMIC) from None
    return recorder.finish(inputs, results)


def _as_lists(argument: Any) -> Any:
    return list(map(_as_lists, argument)) if isinstance(argument, list | tuple) else argument


def _checked(found: tuple[Any, ...], call: Call) -> list[Tensor | None]:
    results: list[Tensor | None] = []
    for index, wanted in enumerate(call.results):
        got = found[index] if wanted is not None and index < len(found) else None
        require(wanted is None or got is not None or index == 0)
        if wanted is not None and tensors.kind(got) != tensors.kind(wanted):
            raise TypeError(
                f"it gives {tensors.kind(got)} where {tensors.kind(wanted)} is expected"
            )
        results.append(got)
    return results


class _Recorder(_compat.TorchDispatchMode):
    """Constants that a rule may read are real tensors, and all else is fake."""

    def __init__(self, rewriting: Rewriting, mode: Any, allowance: int) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self._rewriting, self._mode, self._allowance = rewriting, mode, allowance
        self._nodes: dict[int, tuple[fx.Node, object]] = {}  # By id, so it holds the value too.
        self._facts: dict[fx.Node, Fact] = {}
        self._recipes: dict[fx.Node, tuple[OpOverload, Any, Any]] = {}
        self._long_ranges: dict[int, tuple[Tensor, OpOverload, Any, Any]] = {}
        self._views: dict[str, Tensor] = {}
        self._weight_bytes = 0

    def add_input(self, val: Any, fact: Fact) -> Any:
        if not isinstance(val, Tensor):
            self._add(self.graph.placeholder("size"), val, Fact(Role.PRELUDE))
            return fakes.simplified(val)
        fake = fakes.fake_empty(self._mode, val)
        node = self._add(self.graph.placeholder("operand"), fake, fact)
        if fact.value is None:
            self._weight_bytes += fake.nbytes if fact.is_constant else 0
            return fake
        real = fact.value.detach()
        self._nodes[id(real)] = node, real
        return real

    def finish(self, inputs: tuple[fx.Node, ...], results: list[Tensor | None]) -> Body:
        ends = tuple(node and self._with_its_transpose(node) for node in map(self._node, results))
        self.graph.output(ends)
        for node in reversed(self.graph.nodes):
            if node.op == "call_function" and not node.users:
                self.graph.erase_node(node)
        folded = sum(node.meta["val"].nbytes for node in self._recipes if node.users)
        require(folded <= self._weight_bytes + SMALL, GROWS)
        return Body(self.graph, inputs, ends, self._facts, self._recipes)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim" or func is aten.detach_.default:  # `torch.tensor` calls it.
            return func(*args, **kwargs)
        if _compat.schema(func).is_mutable:
            raise TypeError(f"it calls {func}, which works in place")
        leaves = pytree.tree_leaves((args, kwargs))
        is_known = not any(isinstance(x, torch.SymInt) or _compat.is_fake(x) for x in leaves)
        if is_known and _may_run_ahead(func):
            result = func(*args, **kwargs)
            if self._may_store(func, leaves, result):
                if func.overloadpacket is aten.arange and result.nbytes > SMALL:
                    self._long_ranges[id(result)] = result, func, args, kwargs
                return result
        if func.overloadpacket in _COPIES:
            return args[0]
        if func is aten.full_like.default:
            one = torch.full((), args[1], dtype=kwargs.get("dtype") or args[0].dtype)
            with self:
                return one.expand(args[0].shape)
        if func is aten._to_copy.default:
            func = torch.ops.dim_order_ops._to_dim_order_copy.default
            kwargs = {"dtype": kwargs.get("dtype") or args[0].dtype}
        if func in _VIEWS:
            func = aten.view_copy.default
        elif (result := self._decomposed(func, args, kwargs)) is not NotImplemented:
            return result
        return self._record(overload(spellings(func)[-1]), args, kwargs)

    def _may_store(self, op: OpOverload, leaves: list[Any], result: Any) -> bool:
        """Only a factory may make a large constant. What copies or broadcasts runs at run time."""
        made = [x for x in pytree.tree_leaves(result) if isinstance(x, Tensor)]
        read = [x for x in leaves if isinstance(x, Tensor)]
        if not read or op.overloadpacket.__name__.startswith("new_"):
            return sum(x.nbytes for x in made) <= self._allowance
        return sum(x.numel() for x in made) <= max(_FEW, *(x.numel() for x in read))

    def _decomposed(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        stays = _HAVE_RULES.intersection(spellings(op)) or str(op) in self._rewriting.whole
        if stays or op.namespace != "aten":
            return NotImplemented
        decompose = exir.decompositions().get(op) or (_compat.is_composite(op) and op.decompose)
        with self:
            return decompose(*args, **kwargs) if decompose else NotImplemented

    def _record(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        if not all("Tensor" in str(result.type) for result in _compat.schema(op).returns):
            raise TypeError("it reads a tensor's values in Python")
        if op is aten.mul.Tensor and isinstance(args[1], int | float) and args[1] == 1:
            require(args[0].is_floating_point() or isinstance(args[1], int))
            return args[0]
        given, args = args, self._with_ranges_counted(respelled(op, args))
        args, kwargs = pytree.tree_map(self._node, (args, kwargs))
        if op in (aten.mm.default, aten.addmm.default):
            args = [*args[:-1], self._with_its_transpose(args[-1])]
        if op is aten.view_copy.default and _has_every_dynamic_size(given[1]):
            with self._mode:  # The operator would write them in a way that looks like other sizes.
                val = torch.empty(given[1], dtype=given[0].dtype)
        else:
            val = fakes.fake_call(self._mode, op, *map_arg((args, kwargs), graphs.val))
        if _changes_nothing(op, args, kwargs, val):
            return self._value(pytree.tree_leaves(args)[0])
        if op is aten.view_copy.default:  # Equal views will be shared, and a check should see that.
            val = self._views.setdefault(repr(args), val)
            if id(val) in self._nodes:
                return val
        if "dim_order" in binding.bind(op, (), {}):
            kwargs = kwargs | {"dim_order": list(fakes.dim_order(val))}
        self._add_call(op, tuple(args), kwargs, val)
        return val

    def _add_call(self, op: OpOverload, args: Any, kwargs: Any, val: Any) -> None:
        operands = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, fx.Node)]
        if role := self._role_if_folded(op, operands, val):
            node = self._add(self.graph.placeholder("folded"), val, Fact(role))
            self._recipes[node] = op, args, kwargs
            return
        is_prelude = all(self._facts[operand].is_prelude for operand in operands)
        fact = Fact(Role.PRELUDE if is_prelude else Role.DATA)
        node = self._add(self.graph.call_function(exir.edge(op), args, kwargs), val, fact)
        for index, item in enumerate(() if isinstance(val, Tensor) else val):
            self._add(self.graph.call_function(operator.getitem, (node, index)), item, fact)

    def _with_ranges_counted(self, args: list[Any]) -> list[Any]:
        """Have the host count out a long range that only it reads, rather than store it."""
        traced = [arg for arg in args if _compat.is_fake(arg)]
        if not traced or any(self._facts[self._node(x)].role is not Role.PRELUDE for x in traced):
            return args

        def counted(_: Tensor, op: OpOverload, ends: Any, options: Any) -> Tensor:
            start, stop, step = [0, *ends, 1] if len(ends) == 1 else [*ends, 1][:3]
            return self._record(aten.arange.start_step, (start, stop, step), options)

        return [
            counted(*self._long_ranges[id(x)]) if id(x) in self._long_ranges else x for x in args
        ]

    def _role_if_folded(self, op: OpOverload, operands: list[fx.Node], val: Any) -> Role | None:
        """Return the role of a result that can be computed from weights ahead of time."""
        roles = {self._facts[operand].role for operand in operands}
        if roles == {Role.RESHAPABLE} and op is aten.view_copy.default:
            return Role.RESHAPABLE
        if roles == {Role.INTEGERS} and op in (aten.view_copy.default, aten.permute_copy.default):
            return Role.INTEGERS
        if roles != {Role.OWN} or not isinstance(val, Tensor):
            return None
        vals = [operand.meta["val"] for operand in operands]
        dequantizes = val.is_floating_point() and not vals[0].is_floating_point()
        if dequantizes or not _may_run_ahead(op):
            return None
        is_static = isinstance(val.numel(), int)
        return Role.OWN if is_static and val.numel() <= max(x.numel() for x in vals) else None

    def _with_its_transpose(self, node: fx.Node) -> fx.Node:
        """Leave a weight's transpose in the graph, for a backend that counts on finding it."""
        op, args, _ = self._recipes.get(node, (None, (), None))
        if not self._rewriting.keeps_transposes or op is not aten.permute_copy.default:
            return node
        moved = self.graph.call_function(exir.edge(op), tuple(args))
        moved.meta["val"], self._facts[moved] = node.meta["val"], Fact()
        return moved

    def _node(self, value: Any) -> Any:
        """Return the node for a tensor or a dynamic size, and anything else as it is."""
        if id(value) in self._nodes:
            return self._nodes[id(value)][0]
        if not isinstance(value, Tensor | torch.SymInt):
            return value
        if isinstance(value, torch.SymInt):
            if isinstance(size := fakes.simplified(value), int):
                return size
            return self._add(self.graph.placeholder("size"), value, Fact(Role.PRELUDE))
        real = value.detach().contiguous()
        fake = fakes.fake_empty(self._mode, real)
        node = self._add(self.graph.placeholder("constant"), fake, Fact(Role.OWN, real))
        self._nodes[id(value)] = node, value
        return node

    def _value(self, node: fx.Node) -> Tensor:
        real = self._facts[node].value
        if real is not None:
            self._nodes[id(real)] = node, real
        return node.meta["val"] if real is None else real

    def _add(self, node: fx.Node, val: Any, fact: Fact) -> fx.Node:
        node.meta["val"], self._facts[node] = val, fact
        if isinstance(val, Tensor):
            self._nodes[id(val)] = node, val
            if fact.is_constant:
                setattr(val, tools.CONSTANT, True)
        return node


def _may_run_ahead(op: OpOverload) -> bool:
    """Whether it may be folded. What is random may not, and another namespace may dequantize."""
    return constants.is_deterministic(op) and "empty" not in op.name()


def _has_every_dynamic_size(sizes: list[Any]) -> bool:
    return any(isinstance(size, torch.SymInt) for size in sizes) and "-1" not in map(str, sizes)


def _changes_nothing(op: OpOverload, args: Any, kwargs: Any, val: Any) -> bool:
    """A copy into another memory format does change something."""
    if not traits.is_idle_call(op, binding.bind(op, args, kwargs), val):
        return False
    return op.namespace != "dim_order_ops" or val.stride() == graphs.val(args[0]).stride()
