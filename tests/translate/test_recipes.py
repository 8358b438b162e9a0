"""TRL's names for the RL recipe, episodes, distillation and judging a run."""

import shlex

import pytest
import yaml

from snugfit.config.load import build_config
from snugfit.config.methods import METHOD_OPTIONS
from snugfit.translate.command import translate

HELD_OUT = "--eval_strategy steps --eval_steps 5"
CASES = {
    "grpo --loss_type cispo --epsilon_high 5": {"loss_type": "cispo", "clip_high": 4},
    "grpo --loss_type grpo --importance_sampling_level sequence --epsilon 3e-4": {
        "loss_type": "gspo",
        "clip_low": 3e-4,
    },
    "rloo --mask_truncated_completions": {"mask_truncated": True},
    "grpo --use_vllm": {"importance_cap": 3},
    "grpo --use_vllm --vllm_importance_sampling_correction false": {"importance_cap": 0},
    "grpo --vllm_importance_sampling_cap 1.5": {"importance_cap": 1.5},
    "grpo --reward_funcs a.b get_soft_overlong_punishment --reward_weights 2 1": {
        "overlong_buffer": 256,
        "reward": ["a.b"],
        "reward_weights": [2],
    },
    """grpo --generation_kwargs '{"stop": ["</answer>"]}'""": {"stop": ["</answer>"]},
    "grpo --tools a.py:f a.py:g --max_tool_calling_iterations 3": {
        "tools": ["a.py:f", "a.py:g"],
        "max_turns": 4,
    },
    "grpo --environment_factory a.py:Game": {"environment": "a.py:Game"},
    "distillation --teacher_model_name_or_path big --beta 1": {
        "method": "distill",
        "teacher": "big",
        "samples_per_prompt": 1,
    },
    f"grpo {HELD_OUT} --load_best_model_at_end --num_generations_eval 4 --save_total_limit 3": {
        "keep_best": "eval_reward",
        "eval_samples": 4,
        "keep_checkpoints": 3,
    },
    f"dpo {HELD_OUT} --metric_for_best_model rewards/accuracies --early_stopping_patience 2": {
        "keep_best": "eval_accuracy",
        "patience": 2,
    },
}


@pytest.mark.parametrize("flags", CASES)
def test_it_is_carried_into_a_config_that_is_accepted(flags, tmp_path):
    text = translate(shlex.split(f"trl {flags} --model_name_or_path m --dataset_name d"), None)
    options = yaml.safe_load(text)
    assert {name: options.get(name) for name in CASES[flags]} == CASES[flags]
    assert "NOT carried" not in text
    (tmp_path / "run.yaml").write_text(text)
    method = options["method"]
    build_config(method, METHOD_OPTIONS[method], {"config": tmp_path / "run.yaml"})
