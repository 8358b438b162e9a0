"""Encoders as reward models."""

import pytest
from tokenizers.processors import TemplateProcessing

import snugfit
from snugfit.errors import InputError

from support.general import ENCODERS, settings
from support.jobs import build_trainer, job_options
from support.stock import standalone_scores
from support.tiny import word_tokenizer, write_model


def write_encoder(folder, family="bert", **changes):
    """Its tokenizer brackets a text and has no stop token, as BERT's does."""
    tokenizer = word_tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<unk> $A <eos>", special_tokens=[("<unk>", 2), ("<eos>", 1)]
    )
    tokenizer.eos_token, tokenizer.sep_token = None, "<eos>"
    changes = settings(ENCODERS, family) | {"scalar": True, "eos_token_id": None} | changes
    return write_model(folder / family, family, tokenizer=tokenizer, **changes)


@pytest.mark.parametrize(("family", "method"), [("bert", "ppo"), *((k, "rloo") for k in ENCODERS)])
def test_an_encoder_scores_as_stock_does(family, method, tiny, tmp_path):
    encoder = write_encoder(tmp_path, family)
    options = {"reward": None, "reward_model": encoder, "samples_per_prompt": 2}
    _, samples = build_trainer(method, tiny(), tmp_path, **options).step(1)
    expected = standalone_scores(encoder, [s["prompt"] + s["completion"] for s in samples])
    assert len(set(expected)) > 2
    assert [sample["reward"] for sample in samples] == pytest.approx(expected, abs=1e-5)


def test_an_encoder_leaves_the_policy_its_levers(tiny, tmp_path):
    options = job_options("rloo", tiny(), tmp_path, reward_model=write_encoder(tmp_path))
    plan = snugfit.plan("rloo", pin=["mlp_chunks=2", "pack_tokens=100"], **options)
    assert plan.general == {"reward": "it is an encoder"}
    assert (plan.choices.mlp_chunks, plan.choices.pack_tokens) == (2, 100)


def test_roberta_has_fewer_positions_than_rows_for_them(tiny, tmp_path):
    encoder = write_encoder(tmp_path, "roberta", max_position_embeddings=66, pad_token_id=1)
    trainer = build_trainer("rloo", tiny(), tmp_path, reward_model=encoder)
    assert trainer.spec.role("reward").shape.positions == 64


def test_an_encoder_is_refused_in_any_other_role_or_with_several_labels(tiny, tmp_path):
    encoder = write_encoder(tmp_path, scalar=False)
    with pytest.raises(InputError, match="can be a --reward-model, but not the policy"):
        build_trainer("reward", encoder, tmp_path)
    with pytest.raises(InputError, match="with 2 labels, not one score"):
        build_trainer("rloo", tiny(), tmp_path, reward_model=encoder)
