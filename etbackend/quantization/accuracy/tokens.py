"""Judges a language model's logits by the probabilities that they give, too.

The logits of a row may have far more in common than apart, and most are of tokens that are never
chosen. So GPT-2 can be at 22 dB, and have half as much perplexity again. The variance of the error,
with each token counted by its probability, is twice the KL divergence. It is held against
`SIGNAL`, so that 20 dB is a divergence of 0.02, which raises the perplexity by about 2%.
"""

from collections.abc import Iterable

from torch import Tensor, fx

from etbackend._ir import graphs
from etbackend.quantization.accuracy.layers import layer_at
from etbackend.quantization.accuracy.running import Net

SIGNAL = 4.0  # For each row.


def logits_among(outputs: Iterable[fx.Node], net: Net) -> list[fx.Node]:
    """Return those with a score for each row of the largest table, if a layer has its shape."""
    lookups = (node for node in net.steps if graphs.family(node) == "embedding")
    shapes = [graphs.val(node.all_input_nodes[0]).shape for node in lookups]
    if not shapes:
        return []
    words, width = max(shapes, key=lambda shape: shape.numel())
    weights = (graphs.val(layer.weight) for layer in filter(None, map(layer_at, net.steps)))
    has_a_head = any(sorted(x.squeeze().shape) == sorted((words, width)) for x in weights)
    scoring = (x for x in outputs if list(map(str, graphs.val(x).shape[-1:])) == [str(words)])
    return list(scoring) if has_a_head and words != width else []


def as_it_counts(error: Tensor, logits: Tensor) -> Tensor:
    """Return what has that variance as the sum of its squares."""
    shares = logits.detach().softmax(-1).nan_to_num(0)
    error = error.where(shares > 0, 0)
    return (error - (error * shares).sum(-1, keepdim=True)) * shares.sqrt()
