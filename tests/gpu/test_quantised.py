"""Quantised weights on the tuned path, where decoding reads codes, against the portable one."""

import pytest
from torch._dynamo.utils import counters

from support.jobs import PLAIN_STEP, assert_same_online_steps, build_trainer

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("quantize", "lora_rank"), [("nf4", 4), ("int8", 32), ("nf4", 96)])
def test_codes_give_the_portable_paths_samples_and_gradients(quantize, lora_rank, tiny, tmp_path):
    options = PLAIN_STEP | {"lr": 0.1, "beta": 0.1, "quantize": quantize, "lora_rank": lora_rank}
    folder = tiny("qwen2")
    portable = build_trainer("grpo", folder, tmp_path, **options, pin="attention=portable")
    tuned = build_trainer("grpo", folder, tmp_path, **options)
    kernels, compiled_by_proof = tuned.plan.kernels["policy"], counters["stats"]["unique_graphs"]
    assert tuned.plan.choices.graphs and kernels.direct_rows
    assert kernels.fused_decode == (lora_rank <= 64)
    assert_same_online_steps(tuned, portable)
    assert counters["stats"]["unique_graphs"] == compiled_by_proof


@pytest.mark.slow
@pytest.mark.parametrize("quantize", ["int8", "nf4"])
def test_in_bf16_codes_keep_the_sampler_as_near_the_trainer_as_bf16_weights_do(
    quantize, tiny, tmp_path
):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "head_dim": 128, "vocab_size": 8192}
    folder = tiny(**sizes, num_attention_heads=8, num_hidden_layers=8)
    options = {"precision": "bf16", "lora_rank": 16, "lr": 1e-5, "max_response_tokens": 40}
    ours, plain = (
        build_trainer("grpo", folder, tmp_path, **options, **more).step(1)[0]["logprob_gap"]
        for more in ({"quantize": quantize}, {})
    )
    print(f"mean gap {ours:.4f}, and unquantised {plain:.4f}")
    assert 0 < ours <= 2 * plain
