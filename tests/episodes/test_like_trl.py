"""The same tools and environment class, unchanged, in TRL and in snugfit."""

from pathlib import Path

import pytest
from datasets import Dataset
from transformers import AutoTokenizer

from support.agents import (
    QUESTION,
    Counter,
    add,
    agent_trainer,
    call_of,
    chat_tokenizer,
    write_speaker,
)


def test_rewards_are_given_the_same_episodes(tmp_path, monkeypatch):
    trl = pytest.importorskip("trl")
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    template = Path(trl.__file__).with_name("chat_templates") / "qwen3.jinja"
    tokenizer = chat_tokenizer(template.read_text("utf-8"))
    turn = "\n".join([call_of("add", a=1, b=2), call_of("absent"), call_of("bump", by=2)])
    model, seen = write_speaker(tmp_path / "model", turn, tokenizer=tokenizer), []
    rows = [{"prompt": QUESTION, "goal": 4}]

    def reward(prompts, completions, completion_ids, environments, goal, **_):
        counts = [environment.count for environment in environments]
        seen.append((prompts, completions, completion_ids, counts, goal))
        return [0.0] * len(prompts)

    options = {"tools": add, "environment": Counter, "max_turns": 3, "top_k": 1, "data": rows}
    ours = agent_trainer(model, tmp_path, reward=reward, max_response_tokens=600, **options)
    line, samples = ours.step(1)

    sizes = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 600}
    sizes |= {"max_steps": 1, "max_tool_calling_iterations": 2, "top_k": 1, "logging_steps": 1}
    config = trl.GRPOConfig(
        str(tmp_path / "trl"), use_cpu=True, bf16=False, save_strategy="no", report_to=[], **sizes
    )
    theirs = trl.GRPOTrainer(
        model,
        reward,
        config,
        Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(model),
        tools=[add],
        environment_factory=Counter,
    )
    theirs.train()

    assert seen[0] == seen[1] and seen[0][3] == [4, 4]
    assert line["reward/Counter"] == theirs.state.log_history[0]["rewards/Counter/mean"] == 1
    assert samples[0]["prompt_ids"] == theirs._tokenize_prompts(seen[1][0])[0][0]
