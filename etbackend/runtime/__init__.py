"""Backends inside ExecuTorch's real runtime."""

from etbackend.runtime.events import Event, event
from etbackend.runtime.program import Method, Program, load
from etbackend.runtime.registry import register

__all__ = ["Event", "Method", "Program", "event", "load", "register"]
