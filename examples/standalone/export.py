"""Writes model.pte, input.bin and PyTorch's answer, expected.bin, into the current folder."""

import torch
from etbackend.partitioners import SamplePartitioner
from torch import nn

import etbackend

torch.manual_seed(0)
layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)
model = nn.Sequential(*layers, nn.LogSoftmax(1)).eval()
image = torch.randn(1, 3, 32, 32)

etbackend.save(etbackend.lower(model, (image,), SamplePartitioner()), "model.pte")
image.numpy().tofile("input.bin")
model(image).detach().numpy().tofile("expected.bin")
