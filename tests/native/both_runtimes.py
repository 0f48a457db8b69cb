"""Runs every case of a backend's schemes on both of its runtimes, and prints those that differ."""

import sys

import torch

import etbackend
from etbackend.named_backend import NamedBackend
from etbackend.testing import answers
from etbackend.testing.stages import Compiler

target = NamedBackend(sys.argv[1])
compiler, calls = Compiler(target, "lower"), 0
for name in compiler.names("schemes", ()):
    pte, expected = answers.unpacked(compiler.build(name, delegate=True).payload)
    programs = []
    for native in (False, True):
        etbackend.runtime.register(target.backend(native), native=native)
        programs.append(etbackend.runtime.load(pte))
    for call in expected.calls.values():
        calls += 1
        if not all(map(torch.equal, *(each["forward"].execute(call) for each in programs))):
            print(name)
print(calls, "calls")
