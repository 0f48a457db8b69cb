"""A backend's `Graph` to and from FlatBuffers, in the format of `schemas/graph.fbs`."""

from etbackend.serialization.format import VERSION
from etbackend.serialization.generate import generate_python, schema_path
from etbackend.serialization.reader import read
from etbackend.serialization.writer import why_not_writable, write

__all__ = ["VERSION", "generate_python", "read", "schema_path", "why_not_writable", "write"]
