"""Tiny models that call tools, and the tools and environments that tests give them."""

import json
from itertools import groupby

import torch

from snugfit.chat.template import NAMED_TEMPLATES

from support.jobs import build_trainer
from support.subwords import byte_tokenizer, write_with
from support.tiny import stock_model

END = "<|im_end|>"
QUESTION = [{"role": "user", "content": "Add."}]


def call_of(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def chat_tokenizer(template=NAMED_TEMPLATES["chatml"]):
    tokenizer = byte_tokenizer(template=template)
    tokenizer.backend_tokenizer.post_processor = None
    tokenizer.add_tokens(["<|im_start|>", END], special_tokens=True)
    return tokenizer


def write_speaker(folder, *turns, tokenizer=None):
    """After a prompt it says one of `turns`, each of which is a single token, and stops.

    The first is the likeliest by a little.
    """
    tokenizer = tokenizer or chat_tokenizer()
    tokenizer.add_tokens(list(turns))
    (newline,), (end,) = (tokenizer.encode(text, add_special_tokens=False) for text in ("\n", END))
    said = tokenizer.convert_tokens_to_ids(list(turns))
    model = stock_model(write_with(folder, tokenizer, gain=0.1, max_position_embeddings=4096))
    with torch.no_grad():
        for place, (before, after) in enumerate([([newline], said), (said, [end])]):
            model.model.embed_tokens.weight[before, place] = 5
            model.lm_head.weight[after, place] = 4
        model.lm_head.weight[said[0], 0] += 0.05
    model.save_pretrained(folder)
    return str(folder)


def episode_options(**changes):
    options = {"data": [{"prompt": QUESTION, "goal": goal} for goal in (3, 4)], "batch_size": 2}
    options |= {"samples_per_prompt": 2, "max_prompt_tokens": None, "max_response_tokens": 400}
    return options | {"reward": letters, "log_samples": -1} | changes


def agent_trainer(model, folder, method="grpo", ranks=None, **changes):
    return build_trainer(method, model, folder, ranks, **episode_options(**changes))


def segments(sample, tokenizer):
    """The text of each stretch of sampled tokens, and of given ones, in turn."""
    runs = groupby(zip(sample["completion_ids"], sample["trained"], strict=True), lambda p: p[1])
    return [tokenizer.decode([token for token, _ in run]) for _, run in runs]


def letters(completion_ids):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def echo(messages):
    """Its length depends on what was said, and it ends one episode in four."""
    size = sum(messages[-1]["content"].encode()) % 20
    return "go on, " * (size // 5) if size >= 5 else None


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One number.
        b: The other.
    """
    return a + b


class Counter:
    def reset(self, goal, **_):
        self.goal, self.count = goal, 0
        return f" Count to {goal}."

    async def bump(self, by: int) -> str:
        """Raise the count.

        Args:
            by: How much.
        """
        self.count += by
        return f"It is {self.count}."

    def get_reward(self):
        return float(self.count == self.goal)
