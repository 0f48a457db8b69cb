"""Chips with any set of operators, and a way to put a model through one."""

import contextlib
import logging

import torch
from support import ROOT, Emitting, assert_runs_like, delegated_ops, host_ops

import etbackend
from etbackend import Unsupported, op
from etbackend._loading import import_file
from etbackend.diagnostics.placements import short_name

example = import_file(ROOT / "examples" / "twenty_operators.py")
Twenty = example.Twenty

# Its operators have almost nothing in common with those of `Twenty`.
OTHER = """add.Tensor mul.Tensor clamp.default sigmoid reciprocal sqrt mean.dim _softmax linear
    matmul avg_pool2d max_pool2d_with_indices index_select constant_pad_nd view permute
    slice.Tensor cat.default convolution"""


def chip(operators, *, rank=4, dtypes=(torch.float32,), dynamic=False, check=None, **members):
    """Return a backend with these operators. Indices may be int64, unless it has int32."""

    def fits(node):
        indices = [node.args.get("indices"), node.args.get("index")]
        for value in (*node.inputs, *(value for value in node.outputs if not value.is_unused)):
            if (value.is_dynamic and not dynamic) or (value.is_scalar and dynamic != "sizes"):
                return Unsupported("it has a dynamic size")
            if len(value.shape) > rank:
                return Unsupported("it has too many dimensions")
            is_free = value.is_scalar or (value in indices and torch.int32 not in dtypes)
            if value.dtype not in dtypes and not is_free:
                return Unsupported(f"it computes in {value.dtype}")
        return check(node) if check else True

    @op(*operators.split(), check=fits)
    def instruction(self, node):
        assert fits(node), f"the backend was given {node}, which it refuses"

    members = {"id": "Chip", "legalize": True, "instruction": instruction} | members
    return type("Chip", (Emitting,), members)()


def short(names):
    return list(map(short_name, names))


class Run:
    """A model that has been lowered, and has matched PyTorch in the runtime."""

    def __init__(self, backend, model, *calls, dynamic_shapes=None, tolerance=1e-4, **options):
        partitioner = etbackend.AutoTagPartitioner(backend, **options)
        with no_rule_fails():
            lowered = etbackend.lower(
                model.eval(), calls[0], partitioner, dynamic_shapes=dynamic_shapes
            )
        self.lowered, self.pte = lowered, lowered.to_executorch().buffer
        assert_runs_like(model, self.pte, *calls, backends=[backend], tolerance=tolerance)
        self.host = short(host_ops(lowered))
        self.delegates = list(map(short, delegated_ops(lowered)))

    @property
    def report(self):
        return str(etbackend.explain(self.lowered))

    @property
    def whole(self):
        """The operators of the one delegate that is all there is, but for its views."""
        assert (len(self.delegates), self.host) == (1, []), self.report
        return [name for name in self.delegates[0] if name != "view"]


@contextlib.contextmanager
def no_rule_fails():
    """The search passes over a built-in rule that raises, and only logs it."""
    failures, logger, handler = [], logging.getLogger("etbackend.legalization"), logging.Handler()
    handler.emit = lambda record: failures.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
    assert not failures, failures[0][:30] + failures[0][-200:]
