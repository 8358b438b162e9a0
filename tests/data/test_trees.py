"""A response that forks is trained as stock transformers would train each of its turns."""

import random

import pytest
import torch
from pytest import approx
from tokenizers import processors
from torch.nn.functional import logsigmoid

from snugfit.chat.examples import Example, Response
from snugfit.engine.batch import Batch
from snugfit.engine.packs import pack_batch

from support.jobs import PLAIN_STEP, build_trainer, relative_error, step_gradients
from support.stock import gradients_of
from support.subwords import byte_tokenizer, write_with
from support.tiny import stock_logprobs, stock_model, write_rows

# Earlier turns lose their reasoning, and the system text moves to before the last question.
REWRITING = (
    "{% set asks = messages | selectattr('role', 'eq', 'user') | list %}"
    "{% for m in messages[1:] %}{% if m.role == 'user' %}"
    "{{ messages[0].content if m == asks[-1] else '' }}[{{ m.content }}]"
    "{% else %}{{ m.content if loop.last else m.content.split('</think>')[-1] }}{{ eos_token }}"
    "{% endif %}{% endfor %}"
)


def random_tree(rng):
    ids, trained, forks, length = [], [], [], 0
    for branch in range(rng.randint(1, 4)):
        kept, size = rng.randint(0, length), rng.randint(1, 9)
        forks += [(len(ids), kept)] if branch else []
        ids += rng.choices(range(5, 50), k=size)
        trained += [*(rng.random() < 0.5 for _ in range(size - 1)), True]
        length = kept + size
    return Response(ids, trained, tuple(forks))


def predictions(response):
    """Each trained token, after all that is read before it."""
    return [
        one.ids[: place + 1]
        for _, one in response.unforked([3])
        for place, is_trained in enumerate(one.trained)
        if is_trained
    ]


def test_a_cut_tree_keeps_exactly_the_trained_tokens_within_the_limit():
    rng = random.Random(0)
    for _ in range(300):
        tree, room = random_tree(rng), rng.randint(1, 20)
        cut = tree.cut(room)
        assert cut.length <= room
        assert predictions(cut) == [ids for ids in predictions(tree) if len(ids) <= room]


def test_no_pack_of_trees_is_larger_than_one_of_unforked_rows_could_be():
    rng = random.Random(0)
    for _ in range(100):
        examples = [Example([3] * rng.randint(1, 5), (random_tree(rng),)) for _ in range(3)]
        lengths = [len(e.prompt) + e.responses[0].length for e in examples]
        budget = rng.choice([max(lengths), 10_000])
        packs = pack_batch(Batch(examples), budget, 1)
        assert max(sum(tree.size for tree in p.trees()) for p in packs) <= min(budget, sum(lengths))
        assert sum(len(p.branches) for p in packs) == sum(
            len(e.responses[0].branches) for e in examples
        )


def conversation(name, exchanges):
    messages = [{"role": "system", "content": "Rule "}]
    for number in range(exchanges):
        messages.append({"role": "user", "content": f"q{number}"})
        messages.append({"role": "assistant", "content": f"<think>{name}</think>a{number}"})
    return messages


def turn_logprobs(model, tokenizer, messages):
    """Each turn in a sequence of its own, after the stock prompt."""
    logprobs = []
    for place in range(2, len(messages), 2):
        prompt = tokenizer.apply_chat_template(
            messages[:place], add_generation_prompt=True, return_dict=False
        )
        own = tokenizer.encode(messages[place]["content"] + "<eos>", add_special_tokens=False)
        logprobs.append(stock_logprobs(model, prompt, own))
    return torch.cat(logprobs)


@pytest.mark.parametrize(
    ("method", "has_start"), [("sft", True), ("sft", False), ("dpo", False), ("kto", True)]
)
def test_a_step_on_trees_has_the_gradient_of_each_turn_after_its_own_prompt(
    tmp_path, method, has_start
):
    tokenizer = byte_tokenizer(template="{{ bos_token }}" * has_start + REWRITING)
    if not has_start:  # so the sequences share not even their first token
        tokenizer.backend_tokenizer.post_processor = processors.ByteLevel()
    folder = write_with(tmp_path / "model", tokenizer, num_hidden_layers=1)
    pairs = [(conversation("good", n), conversation("so bad", 4 - n)) for n in (1, 3)]
    rows = [{"prompt": a[:2], "chosen": a[2:], "rejected": b[2:]} for a, b in pairs]
    options = PLAIN_STEP | {"max_prompt_tokens": None, "max_response_tokens": None}
    options |= {"data": write_rows(tmp_path / "pairs.jsonl", rows)}
    options |= {} if method == "sft" else {"beta": 0.5}
    trainer = build_trainer(method, folder, tmp_path, **options)
    figures, gradients = step_gradients(trainer)

    model = stock_model(folder)
    chosen, rejected = (
        [turn_logprobs(model, tokenizer, pair[side]) for pair in pairs] for side in (0, 1)
    )
    good, bad = (
        0.5 * torch.stack([one.sum() - one.sum().detach() for one in side])
        for side in (chosen, rejected)
    )
    loss = {
        "sft": -torch.cat(chosen).mean(),
        "dpo": -logsigmoid(good - bad).mean(),
        "kto": (1 - torch.cat([good, -bad]).sigmoid()).mean(),
    }[method]
    assert figures["loss"] == approx(loss.item(), abs=1e-4)
    assert relative_error(gradients, gradients_of(loss, model)) < 1e-3
