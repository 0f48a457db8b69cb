"""Bias correction: each layer's bias takes up the mean error of all the rounding before it."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, fx

from etbackend.quantization.accuracy.layers import Layer, layer_at
from etbackend.quantization.accuracy.running import Net, RoundedRun, Rounding, Run, Sample
from etbackend.quantization.places import Plan
from etbackend.quantization.scales import Tensors


def correctable(net: Net, plan: Plan) -> dict[fx.Node, Layer]:
    layers = filter(None, map(layer_at, plan))
    return {layer.node: layer for layer in layers if net.is_own(layer.bias)}


class BiasCorrection:
    def __init__(self, net: Net, plan: Plan, stored: Tensors, samples: Sequence[Sample]) -> None:
        self._net, self._samples, self._layers = net, samples, correctable(net, plan)
        self._means: dict[fx.Node, Tensor | int] = defaultdict(int)
        for sample in samples:
            run = Run(net, stored, sample)
            for node in filter(self._layers.__contains__, run.steps()):
                self._means[node] += self._mean(node, run.values[node])

    def __call__(self, rounding: Rounding) -> dict[fx.Node, Tensor]:
        """Return the new biases. The samples run in step, so each layer sees those before it."""
        runs, biases = [RoundedRun(self._net, rounding, each) for each in self._samples], {}
        for node in self._net.steps:
            results = [run.compute(node) for run in runs]
            if (layer := self._layers.get(node)) and layer.bias:
                error = sum(self._mean(node, result) for result in results) - self._means[node]
                biases[layer.bias] = rounding.tensors[layer.bias] - error
                for result in results:
                    result.movedim(layer.axis, -1).sub_(error)
            for run in reversed(runs):
                run.keep(node, results.pop())
                run.release(node)
        return biases

    def _mean(self, node: fx.Node, x: Tensor) -> Tensor:
        """Return one sample's share of each channel's mean."""
        axis = self._layers[node].axis % x.dim()
        others = [dim for dim in range(x.dim()) if dim != axis]
        mean = torch.mean(x, others) if others else x
        return mean.nan_to_num(0, 0, 0) / len(self._samples)
