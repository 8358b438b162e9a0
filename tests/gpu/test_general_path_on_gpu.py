"""The general path with the tuned head and sampler, and its plan against the allocator."""

import json

import pytest
from transformers import AutoConfig

from support.general import GENERAL, settings
from support.jobs import PLAIN_STEP, as_flags, assert_same_online_steps, build_trainer, run_command
from support.tiny import write_model

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", GENERAL)
def test_tuned_kernels_change_no_step(family, tmp_path):
    model = write_model(tmp_path / family, family, **settings(GENERAL, family))
    options = PLAIN_STEP | {"lr": 0.1, "lora_rank": 4, "samples_per_prompt": 3}
    tuned, portable = (
        build_trainer("grpo", model, tmp_path, **options, pin=[f"attention={each}"])
        for each in ("tuned", "portable")
    )
    assert_same_online_steps(tuned, portable)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("bloom", {"hidden_size": 1024, "n_head": 16, "n_layer": 24}),
        ("lfm2", {"num_hidden_layers": 8, "full_attn_idxs": [2, 5]}),
        ("mamba2", {"num_hidden_layers": 4, "hidden_size": 1024, "num_heads": 32}),
    ],
)
def test_a_rehearsal_stays_within_the_plan(family, sizes, tmp_path):
    AutoConfig.for_model(family, **sizes).save_pretrained(tmp_path)
    options = {"model": tmp_path, "hardware": "1xRTX4090", "lora_rank": 8, "batch_size": 4}
    options |= {"max_prompt_tokens": 256, "max_response_tokens": 768}
    done = run_command("rehearse", "rloo", *as_flags(options), "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["general"]
    assert 0.7 * report["peak_bytes"] < report["measured_peak_bytes"] <= report["peak_bytes"]
