"""Every private torch or ExecuTorch name that etbackend uses, and every version difference.

ExecuTorch is imported inside the functions that need it, so that `etbackend.fx` works without it.
"""
