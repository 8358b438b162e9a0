"""Checking, before any weight is loaded, that the rewards can score every row."""

from collections.abc import Sequence

from snugfit.config import RewardOptions
from snugfit.data.dataset import Examples
from snugfit.errors import InputError
from snugfit.rewards.answers import BUILT_IN, expected_number, is_blank
from snugfit.rewards.functions import RewardFunction


def check_rows(
    examples: Examples,
    functions: Sequence[RewardFunction],
    options: RewardOptions,
    has_environments: bool,
) -> None:
    for function in functions:
        function.check_columns([*examples[0].columns, *["environments"] * has_environments])
    checkers = [name for name in options.reward if isinstance(name, str) and name in BUILT_IN]
    if not checkers:
        return
    # With other rewards, a row without an answer is one of another task.
    has_others = len(checkers) < len(functions) + len(options.reward_model)
    for index, example in enumerate(examples):
        solution = example.columns.get("answer")
        if is_blank(solution):
            if not has_others:
                raise InputError(
                    f"{examples.place(index)} has no answer for --reward {checkers[0]} to check. "
                    "Give it one, remove it, or add a reward that applies to it."
                )
        elif "answer" in checkers and expected_number(solution) is None:
            raise InputError(
                f"--reward answer cannot read the answer of {examples.place(index)} as one "
                f"number: {str(solution)[-80:]!r}. For expressions use --reward math, and in a "
                "worked solution put #### before the result."
            )
