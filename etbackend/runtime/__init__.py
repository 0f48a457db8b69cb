"""Backends inside ExecuTorch's real runtime."""

from etbackend.runtime.events import Event, event
from etbackend.runtime.program import Method, Program, load
from etbackend.runtime.registry import get_options, register, set_options

__all__ = ["Event", "Method", "Program", "event", "get_options", "load", "register", "set_options"]
