import functools

import pytest

from support.vision import write_seeing_model


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """Gives the folder of a tiny model with a tower, written once. Tests must not change it."""
    return functools.cache(lambda name: write_seeing_model(tmp_path_factory.mktemp(name), name))
