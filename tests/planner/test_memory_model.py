"""Planned tensor bytes against PyTorch's memory tracker, phase by phase, on the portable path."""

from unittest.mock import MagicMock

import pytest
import torch
from torch.distributed._tools.mem_tracker import MemTracker

from snugfit.config.load import build_config
from snugfit.distributed.ranks import Ranks
from snugfit.job.spec import resolve_job
from snugfit.methods.registry import find_method
from snugfit.training.dry_run import worst_case_phases
from snugfit.training.planning import plan_ahead

from support.tiny import FAMILIES, tiny_config

CPU = torch.device("cpu")
NOT_TENSORS = ("runtime", "fragmentation", "batch")
WIDER = {"intermediate_size": 384, "ffn_dim": 384, "n_inner": 384}

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU has `snugfit rehearse`")


class PhaseTracker(MemTracker):
    """Totals only. Books by module would hold on to tensors, and refuse a second pass."""

    def __init__(self):
        super().__init__()
        self._mod_tracker = MagicMock(parents=(), is_bw=False)

    def peak_of(self, run):
        self._peak_mem.clear()
        run()
        return self.get_tracker_snapshot("peak")[CPU]["Total"]


def planned_and_tracked(method, family, folder, **options):
    known = tiny_config(family).to_dict()
    wider = {key: size for key, size in WIDER.items() if key in known}
    tiny_config(family, vocab_size=1500, num_hidden_layers=4, **wider).save_pretrained(folder)
    sizes = {"batch_size": 4, "max_prompt_tokens": 64, "max_response_tokens": 128}
    options = {"model": folder, "random_weights": True, "precision": "fp32"} | sizes | options
    spec = resolve_job(build_config(method, find_method(method).Options, options))
    plan = plan_ahead(spec, None, None)
    with PhaseTracker() as tracker:
        phases = worst_case_phases(spec, plan, Ranks(CPU))
        tracked = {phase: tracker.peak_of(run) for phase, run in phases}
    # The tracker sees one memory, where the plan tells the rank's from the host's.
    moved = sum(size for part, size in plan.host_parts.items() if part != "ranks")
    planned = {
        phase: moved + sum(n for part, n in plan.phases[phase].items() if part not in NOT_TENSORS)
        for phase in tracked
    }
    return planned, tracked


def assert_plan_holds(*job, **options):
    planned, tracked = planned_and_tracked(*job, **options)
    for phase in tracked:
        assert tracked[phase] <= 1.01 * planned[phase], (phase, planned, tracked)
    assert max(planned.values()) <= 1.15 * max(tracked.values()), (planned, tracked)


@pytest.mark.parametrize("family", FAMILIES)
def test_families(family, tmp_path):
    assert_plan_holds("sft", family, tmp_path)


@pytest.mark.parametrize("method", ["reward", "dpo", "kto", "ppo", "rloo", "grpo", "online-dpo"])
def test_methods(method, tmp_path):
    assert_plan_holds(method, "llama", tmp_path, lora_rank=4 * (method in ("kto", "rloo")))


@pytest.mark.parametrize(
    "options",
    [
        {"pin": ["recompute_blocks=2"]},
        {"pin": ["recompute_blocks=4"], "precision": "bf16"},
        {"pin": ["recompute_blocks=4", "mlp_chunks=4"]},
        {"pin": ["pack_tokens=200", "head_tokens=16"], "optimizer": "rmsprop"},
        {"lora_rank": 4, "quantize": "nf4"},
        {"lora_rank": 4, "quantize": "int8"},
        {"optimizer": "adamw8bit"},
        {"pin": ["recompute_blocks=4", "offload_activations=true"]},
        {"pin": ["host_optimizer=policy"], "precision": "bf16"},
    ],
    ids=str,
)
def test_levers(options, tmp_path):
    assert_plan_holds("sft", "qwen2", tmp_path, **options)


@pytest.mark.parametrize(
    "pins",
    [["cache_tokens=512", "decode_rows=3"], ["parked=reference"], ["streamed=reference"]],
    ids=str,
)
def test_levers_of_an_online_method(pins, tmp_path):
    assert_plan_holds("rloo", "qwen2", tmp_path, pin=pins)
