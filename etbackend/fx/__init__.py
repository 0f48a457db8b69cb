"""Repairs to modules and FX graphs, before export. None of them needs ExecuTorch."""

from etbackend.fx.building import build_graph_module
from etbackend.fx.isolation import isolate_attribute_reads
from etbackend.fx.names import restore_names
from etbackend.fx.observers import share_table_observers
from etbackend.fx.repairs import repair
from etbackend.fx.strays import register_stray_tensors

__all__ = [
    "build_graph_module",
    "isolate_attribute_reads",
    "register_stray_tensors",
    "repair",
    "restore_names",
    "share_table_observers",
]
