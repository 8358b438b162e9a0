"""Keeping stock modules to plain PyTorch where the GPU kernels that they look for cannot run.

transformers takes a recurrence's kernels from packages such as fla whenever those are installed,
and its earlier versions do so even for tensors on the CPU.
"""

import sys
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from transformers.integrations import hub_kernels

if not torch.cuda.device_count():  # importing it would also take seconds, and warn
    sys.modules.setdefault("fla", None)  # type: ignore[arg-type]


def in_plain_torch() -> AbstractContextManager[Any]:
    """For a shrunken copy on the CPU. These two say to use no such kernel, and not to warn."""
    yes = mock.Mock(return_value=True)
    return mock.patch.multiple(
        hub_kernels, create=True, is_torchdynamo_exporting=yes, is_torchdynamo_compiling=yes
    )
