"""The routers' balance loss, against that of stock transformers for each sequence."""

import pytest
import torch

from support.groups import on_ranks
from support.jobs import PLAIN_STEP, build_trainer, job_options, relative_error, step_gradients
from support.moe import tiny_moe
from support.runs import trainer_on
from support.stock import gradients_of
from support.tiny import stock_model

ASKED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}


def no_reward(completions, **_):
    return [0.0] * len(completions)


def one_step(ranks, options):
    trainer, samples = trainer_on(ranks, "grpo", options), []
    sample = trainer.sampler.sample
    trainer.sampler.sample = lambda *args: samples.append(sample(*args)) or samples[-1]
    figures, gradients = step_gradients(trainer)
    return (
        figures,
        gradients,
        [[*e.prompt, *r.ids] for e in samples[0].examples for r in e.responses],
    )


@pytest.mark.parametrize(
    ("family", "size", "pins"),
    [
        ("qwen3_moe", 1, []),
        ("qwen3_moe", 2, ["shards=2", "pack_tokens=20", "recompute_blocks=1", "mlp_chunks=2"]),
        ("minimax", 1, []),
    ],
    ids=["one pack", "groups split over packs and ranks", "the general path"],
)
def test_the_loss_is_the_mean_of_stocks_for_each_sequence(family, size, pins, tiny, tmp_path):
    """With equal rewards, it is all that a step learns from."""
    folder = tiny_moe(tiny, family, **ASKED)
    options = {"reward": no_reward, "batch_size": 2, "samples_per_prompt": 4, "pin": pins}
    options = job_options("grpo", folder, tmp_path, max_response_tokens=5, **options, **PLAIN_STEP)
    (figures, gradients, sequences), *_ = on_ranks(size, one_step, options)
    model = stock_model(folder)
    balance = torch.stack([model(torch.tensor([ids])).aux_loss for ids in sequences]).mean()
    assert figures["balance_loss"] == pytest.approx(balance.item(), rel=1e-5)
    assert figures["loss"] == pytest.approx(0.5 * balance.item(), rel=1e-5)
    assert relative_error(gradients, gradients_of(0.5 * balance, model)) < 1e-4


def test_there_is_none_unless_the_config_asks(tiny, tmp_path):
    folder = tiny_moe(tiny, router_aux_loss_coef=0.5)
    options = {"reward": no_reward, "batch_size": 2, "max_response_tokens": 3, **PLAIN_STEP}
    figures, gradients = step_gradients(build_trainer("grpo", folder, tmp_path, **options))
    assert "balance_loss" not in figures
    assert not any(gradient.any() for gradient in gradients.values())
