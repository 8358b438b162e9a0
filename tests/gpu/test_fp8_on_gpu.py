"""Whole steps in FP8 on the tuned path, against the reference and against bf16.

In bf16 the two paths' last bits tip many codes over, so they agree only within FP8's own error.
`tests/kernels/test_fp8.py` and `test_attention_variants.py` hold each kernel more tightly.
"""

import pytest
import torch
from torch._dynamo.utils import counters

from support.compiling import slow
from support.jobs import PLAIN_STEP, build_trainer, relative_error, step_gradients
from support.moe import tiny_moe

has_fp8 = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not has_fp8, reason="needs a card with FP8")]

SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}


@pytest.mark.parametrize(("family", "lora_rank"), [("llama", 16), slow("qwen3_moe", 0)])
def test_the_tuned_path_is_as_near_fp32_as_the_reference_is(family, lora_rank, tiny, tmp_path):
    """All experts are active, since a token that rounding sends to another is off by far more."""
    folder = tiny(**SIZES) if family == "llama" else tiny_moe(tiny, **SIZES, num_experts_per_tok=5)
    options, portable = PLAIN_STEP | {"lora_rank": lora_rank}, {"pin": "attention=portable"}
    exact, reference, tuned = (
        build_trainer("sft", folder, tmp_path, **options, **more)
        for more in (portable, portable | {"precision": "fp8"}, {"precision": "fp8"})
    )
    assert tuned.plan.choices.compile and tuned.plan.kernels["policy"].fp8
    (figures, expected), (_, theirs), (own, ours) = map(step_gradients, (exact, reference, tuned))
    assert own["loss"] == pytest.approx(figures["loss"], rel=0.02)
    assert 0.03 < relative_error(ours, expected) < 1.5 * relative_error(theirs, expected)


def test_graphs_sample_from_each_rollouts_own_copy(tiny, tmp_path):
    options = {"precision": "bf16", "rollout_precision": "fp8", "beta": 0, "lr": 3e-3}
    options |= {"max_response_tokens": 40}
    reference = build_trainer("grpo", tiny(**SIZES), tmp_path, **options, pin="attention=portable")
    tuned = build_trainer("grpo", tiny(**SIZES), tmp_path, **options)
    compiled_by_proof = counters["stats"]["unique_graphs"]
    assert tuned.plan.choices.graphs
    for step in (1, 2):
        ours, theirs = (each.step(step)[0]["logprob_gap"] for each in (tuned, reference))
        print(f"mean gap {ours:.4f}, and the reference's {theirs:.4f}")
        assert 0.6 * theirs < ours < 1.5 * theirs
    assert counters["stats"]["unique_graphs"] == compiled_by_proof
