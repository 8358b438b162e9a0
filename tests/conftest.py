import functools
import gc
import os
from contextlib import suppress

import pytest
import torch
import transformers

# Without a GPU, Triton's interpreter runs the kernels. It must be chosen before they are defined.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from support.tiny import write_model

torch.set_num_threads(1)  # tiny products only lose by sharing
# With more ranks than cores, gloo's threads would keep interrupting them.
with suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
transformers.logging.disable_progress_bar()


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    gc.freeze()  # every run ends with a collection, which need not search the libraries


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def own_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SNUGFIT_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny model, written once. Tests must not change it."""

    @functools.cache
    def folder(family="llama", **changes):
        return write_model(tmp_path_factory.mktemp(family), family, **changes)

    return folder
