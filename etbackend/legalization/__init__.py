"""Fits a graph to a target: rewrites its operators, and gives them the target's forms.

docs/architecture.md says how the parts fit together.
"""
