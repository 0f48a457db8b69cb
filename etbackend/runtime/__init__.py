"""Backends inside ExecuTorch's real runtime."""

from etbackend.runtime.program import Method, Program, load
from etbackend.runtime.registry import register

__all__ = ["Method", "Program", "load", "register"]
