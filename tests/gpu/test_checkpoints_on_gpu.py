"""Multimodal and quantised checkpoints take the same steps on the tuned path as on the portable."""

import pytest

from support.jobs import PLAIN_STEP, assert_same_online_steps, build_trainer
from support.multimodal import write_whole_model
from support.quantised import WRITERS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "kind", ["gemma3", "mistral3", "qwen3_vl", "mxfp4", "fp8-32", "bnb-nf4-64"]
)
def test_the_tuned_path_gives_the_portable_ones_steps(kind, tmp_path):
    """Other tests compile the blocks of all but Qwen3-VL."""
    folder, pin = tmp_path / "base", f"compile={str(kind == 'qwen3_vl').lower()}"
    if kind in WRITERS:
        WRITERS[kind](folder)
    else:
        write_whole_model(folder, kind)
    options = PLAIN_STEP | {"lora_rank": 4, "lr": 0.1}
    portable = build_trainer("grpo", str(folder), tmp_path, **options, pin="attention=portable")
    tuned = build_trainer("grpo", str(folder), tmp_path, **options, pin=pin)
    assert tuned.plan.choices.tuned
    assert_same_online_steps(tuned, portable)
