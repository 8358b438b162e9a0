"""Compiling is most of what these tests take, so they do little of it, and in a good order."""

import os
from collections import Counter
from itertools import chain, zip_longest
from pathlib import Path

import pytest
import torch
import torch._inductor.config

if torch.cuda.is_available():  # one variant of each kernel, and not the fastest of several
    os.environ["TORCHINDUCTOR_DETERMINISTIC"] = "1"
    torch._inductor.config.deterministic = True
    torch._inductor.config.triton.autotune_pointwise = False


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """One case of each test comes first, and fills the cache for its other cases.

    A worker holds its next test while it runs one, so quick tests lie between the first of these.
    """
    if not torch.cuda.is_available():
        return
    cases = Counter()

    def turn(item):
        cases[item.function] += 1
        return cases[item.function]

    own = sorted((item for item in items if item.path.parent == Path(__file__).parent), key=turn)
    quick = [item for item in items if item not in own]
    items[:] = filter(None, chain(*zip_longest(own, quick)))
