"""The sample backend behind compilers that have limits and opinions."""

import io

import torch
from support import assert_runs_like, graphs_of, lower_by
from torch import nn

import etbackend
from etbackend import AutoTagPartitioner, Unsupported, pattern
from etbackend.compiling.outcomes import operators
from etbackend.sample import SampleBackend

POISON = 12.5


class Picky(SampleBackend):
    """Asks `fits` and `verdict` about each graph, and logs those that it is to compile."""

    id, options = "SampleBackend", ()

    def __init__(self, *, fits=None, verdict=None, **attributes):
        self.fits, self.verdict, self.compiled = fits, verdict, []
        vars(self).update(attributes)

    def cache_key(self):
        return self.options

    def partition_fits(self, partition):
        return self.fits(partition) if self.fits else True

    def compile(self, graph):
        self.compiled.append([node.module or node.op for node in graph.nodes])
        answer = self.verdict(graph) if self.verdict else None
        return super().compile(graph) if answer is None else answer


class Fusing(Picky):
    id = "SampleBackend"

    @pattern("linear", "relu")
    def fused(self, node):
        return node


def weights_of(graph):
    return sum(value.nbytes for value in graph.constants)


def budget(nbytes):
    return lambda graph: weights_of(graph) <= nbytes or Unsupported(f"over {nbytes} bytes")


def poisoned(graph):
    """Return the nodes with a weight that no check could have objected to."""
    return [
        node
        for node in graph.nodes
        if any(value.is_constant and (value.data == POISON).any() for value in node.inputs)
    ]


def naming(graph):
    return Unsupported("error 7: bad weight", nodes) if (nodes := poisoned(graph)) else None


def silent(graph):
    return Unsupported("error 7: bad weight") if poisoned(graph) else None


def chain(*widths, poison=()):
    """Return linear layers from each width to the next, and an input."""
    model = nn.Sequential(*map(nn.Linear, widths, widths[1:], [False] * len(widths)))
    with torch.no_grad():
        for index in poison:
            model[index].weight[0, 0] = POISON
    return model, (torch.randn(1, widths[0]),)


def saved(lowered, **options):
    etbackend.save(lowered, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def run(backend, model, args, route="lower", **options):
    """Lower, check the result in the runtime, and return it."""
    lowered = lower_by(route, model, args, AutoTagPartitioner(backend, **options))
    assert_runs_like(model, saved(lowered), args, args)
    return lowered


def modules(lowered):
    """Return each delegate's submodules, as one text."""
    each = (dict.fromkeys(n.module for n in operators(graph)) for graph in graphs_of(lowered))
    return [" ".join(filter(None, names)) for names in each]
