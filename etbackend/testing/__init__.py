"""Conformance: lower small models to a backend, and run their bytes in ExecuTorch's runtime."""

from etbackend.testing.conformance import ROUTES, Conformance, check
from etbackend.testing.results import Report, Result
from etbackend.testing.suites import SUITES
from etbackend.testing.with_pytest import conformance_test

__all__ = ["ROUTES", "SUITES", "Conformance", "Report", "Result", "check", "conformance_test"]
