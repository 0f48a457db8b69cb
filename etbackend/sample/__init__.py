"""The sample backend."""

from etbackend.sample.backend import SampleBackend

__all__ = ["SampleBackend"]
