"""Cases that take a minute or more to compile, and so run under `make gpu-test-slow`."""

import pytest


def slow(*arguments, **named):
    return pytest.param(*arguments, **named, marks=pytest.mark.slow)


compiled_or_not = pytest.mark.parametrize("compiling", ["compile=false", slow("compile=true")])
"""The kernels and CUDA graphs are the same either way."""
