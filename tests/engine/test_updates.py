"""Whole SFT runs against the stock model under PyTorch's own optimizers, or under PEFT."""

import pytest
import torch
from peft import PeftModel

from support.jobs import build_trainer, relative_error, train
from support.tiny import stock_logprobs, stock_model

RULES = {
    "adamw": lambda groups: torch.optim.AdamW(groups, lr=1e-3, betas=(0.8, 0.9), eps=1e-4),
    "rmsprop": lambda groups: torch.optim.RMSprop(groups, lr=1e-3),
    "sgd": lambda groups: torch.optim.SGD(groups, lr=1e-3),
}


def mean_loss(model, examples):
    return -torch.cat(
        [stock_logprobs(model, e.prompt, e.responses[0].ids) for e in examples]
    ).mean()


@pytest.mark.parametrize("rule", RULES)
def test_three_steps_move_the_weights_as_pytorch_does(rule, tiny, tmp_path):
    options = {"optimizer": rule, "steps": 3, "weight_decay": 0.1, "max_grad_norm": 0.5}
    if rule == "adamw":
        options |= {"adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-4}
    rows = build_trainer("sft", tiny(), tmp_path, **options).data.training
    result = train("sft", tiny(), tmp_path, **options)

    model, start = stock_model(tiny()), stock_model(tiny()).state_dict()
    groups = [
        {
            "params": [p for p in model.parameters() if (p.ndim > 1) == decays],
            "weight_decay": 0.1 * decays,
        }
        for decays in (True, False)
    ]
    optimizer = RULES[rule](groups)
    for line in result.metrics:
        optimizer.zero_grad()
        loss = mean_loss(model, rows.of_step(line["step"]))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        assert (line["loss"], line["grad_norm"]) == pytest.approx(
            (loss.item(), norm.item()), rel=1e-4
        )

    ours, theirs = (
        {name: weight - start[name] for name, weight in trained.state_dict().items()}
        for trained in (stock_model(result.model), model)
    )
    assert relative_error(ours, theirs) < 2e-3


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt"])
def test_stock_peft_loads_an_adapter_and_gives_the_next_steps_loss(family, tiny, tmp_path):
    options = {"lora_rank": 4, "lora_alpha": 12, "lr": 0.02}
    longer = build_trainer("sft", tiny(family), tmp_path, **options, steps=3)
    third = [longer.step(step)[0] for step in (1, 2, 3)][-1]
    result = train("sft", tiny(family), tmp_path, **options)

    examples = longer.data.training.of_step(3)
    adapted = PeftModel.from_pretrained(stock_model(tiny(family)), result.model)
    assert mean_loss(adapted, examples).item() == pytest.approx(third["loss"], rel=1e-5)
    with adapted.disable_adapter():
        assert mean_loss(adapted, examples).item() != pytest.approx(third["loss"], rel=1e-3)


def test_with_lora_the_reference_needs_no_second_model(tiny, tmp_path):
    models = build_trainer("rloo", tiny(), tmp_path, lora_rank=2).models
    assert models["reference"].trunk is models["policy"].trunk
