"""Bias correction: each layer's bias takes up the mean error of all the rounding before it."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, fx

from etbackend.quantization.accuracy.layers import Layer, layer_at
from etbackend.quantization.accuracy.running import Net, RoundedRun, Rounding, Run, Sample, in_step
from etbackend.quantization.places import Plan
from etbackend.quantization.scales import Tensors


def correctable(net: Net, plan: Plan) -> dict[fx.Node, Layer]:
    layers = filter(None, map(layer_at, plan))
    return {layer.node: layer for layer in layers if net.is_own(layer.bias)}


class BiasCorrection:
    def __init__(self, net: Net, plan: Plan, stored: Tensors, samples: Sequence[Sample]) -> None:
        self._net, self._samples, self._layers = net, samples, correctable(net, plan)
        runs = [Run(net, stored, sample) for sample in samples]
        self._means = list(map(self._mean, in_step(runs, self._layers)))

    def __call__(self, rounding: Rounding) -> dict[fx.Node, Tensor]:
        """Return the new biases. The samples run in step, so each layer sees those before it."""
        runs, biases = [RoundedRun(self._net, rounding, each) for each in self._samples], {}
        for stopped, wanted in zip(in_step(runs, self._layers), self._means, strict=True):
            error = self._mean(stopped) - wanted
            for run, node in stopped.items():
                run.values[node].movedim(self._layers[node].axis, -1).sub_(error)
            if bias := self._layers[node].bias:
                biases[bias] = rounding.tensors[bias] - error
        return biases

    def _mean(self, stopped: Mapping[Run, fx.Node]) -> Tensor:
        """Return each channel's mean over the samples."""
        means = []
        for run, node in stopped.items():
            x = run.values[node]
            others = [dim for dim in range(x.dim()) if dim != self._layers[node].axis % x.dim()]
            means.append((x.mean(others) if others else x).nan_to_num(0, 0, 0))
        return torch.stack(means).mean(0)
