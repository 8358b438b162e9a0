"""Images on the tuned path, with compiled towers and graphs, held to the portable one."""

import pytest

from support.compiling import compiled_or_not
from support.jobs import PLAIN_STEP, assert_same_online_steps
from support.runs import trainer_on
from support.vision import image_options, write_seeing_model

pytestmark = pytest.mark.gpu


@compiled_or_not
@pytest.mark.parametrize(("family", "train_vision"), [("qwen3_vl", False), ("gemma4", True)])
def test_steps_on_images_are_those_of_the_portable_path(family, train_vision, compiling, tmp_path):
    folder = write_seeing_model(tmp_path / "model", family)
    changes = {**PLAIN_STEP, "lr": 0.1, "lora_rank": 4, "train_vision": train_vision}
    tuned, portable = (
        trainer_on(None, "grpo", image_options("grpo", folder, tmp_path, pin=pins, **changes))
        for pins in (["attention=tuned", compiling], ["attention=portable"])
    )
    assert tuned.plan.choices.graphs
    assert_same_online_steps(tuned, portable)
