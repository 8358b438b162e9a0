"""Bundled projections, which a GPU compiles, run here as plain PyTorch."""

import pytest

from snugfit.kernels.select import PORTABLE

from support.jobs import PLAIN_STEP, assert_same_online_steps, build_trainer


@pytest.mark.parametrize(
    ("family", "lora_rank"), [("llama", 0), ("qwen2", 4), ("opt", 4), ("gpt2", 4)]
)
def test_bundles_change_no_sample_and_no_gradient(family, lora_rank, tiny, tmp_path):
    options = PLAIN_STEP | {"lr": 0.1, "lora_rank": lora_rank, "beta": 0.1, "samples_per_prompt": 3}
    plain, bundled = (build_trainer("grpo", tiny(family), tmp_path, **options) for _ in range(2))
    backbone = bundled.method.policy.trunk.backbone
    backbone.use_kernels(backbone.context.kernels._replace(fused_linears=True))
    backbone.context.decode_matmul = PORTABLE.lora_matmul
    assert_same_online_steps(bundled, plain)
