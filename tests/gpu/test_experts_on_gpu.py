"""Experts on the tuned path, held to the portable one."""

import numpy as np
import pytest
import torch

from snugfit.chat.examples import Example, Response
from snugfit.engine.batch import Batch
from snugfit.rollout.sampling import SamplingParams

from support.compiling import slow
from support.jobs import (
    PLAIN_STEP,
    assert_same_online_steps,
    build_trainer,
    relative_error,
    step_gradients,
)
from support.moe import tiny_moe

pytestmark = pytest.mark.gpu

WIDE = {"hidden_size": 128, "moe_intermediate_size": 64}
"""Enough for PyTorch's grouped_mm to be chosen."""


def tuned_and_portable(method, model, folder, pins=(), **options):
    return [
        build_trainer(method, model, folder, **PLAIN_STEP | options, pin=[f"attention={p}", *pins])
        for p in ("tuned", "portable")
    ]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {}),
        slow("qwen3_moe", {"lora_rank": 4, "quantize": "nf4"}),
        slow("mixtral", {"pins": ["mlp_chunks=2"]}),
        slow("glm4_moe", {"lora_rank": 4}),
    ],
    ids=str,
)
def test_experts_train_compiled_and_sample_in_graphs(family, options, tiny, tmp_path):
    model = tiny_moe(tiny, family, output_router_logits=True)
    tuned, portable = tuned_and_portable("grpo", model, tmp_path, lr=0.1, **options)
    assert_same_online_steps(tuned, portable)
    assert tuned.plan.choices.compile and tuned.plan.choices.graphs


@pytest.mark.parametrize("rank", [0, 16])
def test_in_bf16_the_gradient_is_the_portable_one_but_for_rounding(rank, tiny, tmp_path):
    """All experts are active, since a token that rounding sends to another is off by far more."""
    model = tiny_moe(tiny, **WIDE, num_experts_per_tok=5)
    options = {"precision": "bf16", "lora_rank": rank}
    tuned, portable = map(step_gradients, tuned_and_portable("sft", model, tmp_path, **options))
    assert relative_error(tuned[1], portable[1]) < 0.04


def test_in_bf16_the_trainer_takes_the_experts_that_a_graph_chose(tiny, tmp_path):
    trainer = build_trainer("grpo", tiny_moe(tiny, **WIDE), tmp_path, precision="bf16")
    batch = trainer.sampler.sample(
        [Example([5, 9, 4])], 4, SamplingParams(), np.random.default_rng(0)
    )
    chosen = batch.trajectories.experts.tokens.flat()["chosen"].reshape(-1, 2)
    assert (chosen >= 0).all() and (chosen[:, 0] != chosen[:, 1]).all()
    gaps = trainer.method.policy.logprobs(batch) - batch.sampler_logprobs
    assert gaps.abs().max() < 0.15


def test_no_block_waits_for_the_host(tiny, tmp_path):
    trainer = build_trainer("sft", tiny_moe(tiny, **WIDE), tmp_path, precision="bf16", lora_rank=16)
    policy, batch = trainer.method.policy, Batch([Example([5, 9], (Response([4, 7, 1]),))])
    policy.logprobs(batch)  # compiles
    blocks = policy.trunk.backbone.blocks
    blocks[0].register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
    blocks[-1].register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"))
    try:
        assert policy.logprobs(batch).isfinite().all()
    finally:
        torch.cuda.set_sync_debug_mode("default")
