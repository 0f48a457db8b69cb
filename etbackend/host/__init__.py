"""Corrections of ExecuTorch's own kernels, which `etbackend check host --suite opinfo` finds.

Most are rules in plain PyTorch, by family. Those that edit more than one call are passes.
"""
