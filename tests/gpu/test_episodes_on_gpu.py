"""Episodes on the tuned path, against the portable one."""

import pytest
from torch._dynamo.utils import counters

from support.agents import agent_trainer, chat_tokenizer, echo
from support.compiling import slow
from support.jobs import PLAIN_STEP, relative_error, step_gradients
from support.qwen3_5 import TEXT_MODELS
from support.subwords import write_with

pytestmark = pytest.mark.gpu

FAMILIES = {"dense": {}, "windowed": {"family": "gemma2"}, "recurrent": TEXT_MODELS["dense"]}


@pytest.mark.parametrize("family", ["dense", slow("windowed"), slow("recurrent")])
def test_later_turns_give_the_portable_paths_step(family, tmp_path):
    """A stop string ends most turns within a round, so that rows decode past it."""
    model = write_with(tmp_path / "model", chat_tokenizer(), **FAMILIES[family])
    options = {"reply": echo, "stop": [*"aeiou"], "max_turn_tokens": 40} | PLAIN_STEP
    options["seed"] = 1  # with 0, one draw lies within rounding of the edge between two tokens
    portable = agent_trainer(model, tmp_path, **options, pin="attention=portable")
    tuned = agent_trainer(model, tmp_path, **options)
    assert tuned.plan.choices.tuned and tuned.plan.choices.graphs
    compiled_by_proof = counters["stats"]["unique_graphs"]

    (figures, gradients), (expected, expected_gradients) = map(step_gradients, (tuned, portable))
    assert figures["turns"] == expected["turns"] > 1
    assert figures["logprob_gap"] < 1e-4 and not figures["preemptions"]
    assert relative_error(gradients, expected_gradients) < 1e-3
    assert counters["stats"]["unique_graphs"] == compiled_by_proof
