"""A Llama policy, and a critic shaped like OPT-350M: narrow head, post-norm, its own tokenizer."""

import pytest
import torch
from pytest import approx

from snugfit.chat.examples import Example, Response
from snugfit.engine.batch import Batch

from support.jobs import PLAIN_STEP, build_trainer, masters, relative_error
from support.stock import gradients_of, of_role, stock_classifier, stock_values
from support.subwords import byte_tokenizer, piece_tokenizer, write_with
from support.tiny import write_rows

PIECES = ["▁sun", "flow", "er", "s", "▁", "<0xC3>", "<0xA9>", "▁the", "<eos>"]
TEXT_BEFORE = ["", " sun", " sunflow", " sunflower", " sunflowers"]
TEXT_BEFORE += [" sunflowers ", " sunflowers ", " sunflowers é", " sunflowers é the"]


def job(folder, critic_tokenizer, prompt="see", template=None, **options):
    """A trainer, its stock critic, and a rollout of PIECES and of a bare stop token."""
    tokenizer = piece_tokenizer([" sun", "flow", "er", " the"], template)
    policy = write_with(folder / "policy", tokenizer)
    critic = write_with(folder / "critic", critic_tokenizer, "opt", scalar=True, seed=1)
    data = write_rows(folder / "rows.jsonl", [{"prompt": prompt}])
    trainer = build_trainer("ppo", policy, folder, data=data, critic=critic, **PLAIN_STEP | options)
    (example,) = trainer.data.training.of_step(1)
    responses = (Response(tokenizer.convert_tokens_to_ids(PIECES)), Response([1]))
    batch = Batch([Example(example.prompt, responses, 1, example.columns)])
    return trainer, stock_classifier(critic), batch


def stock_scores(model, tokenizer, texts):
    return torch.cat([model(torch.tensor([tokenizer.encode(text)])).logits[0] for text in texts])


def test_values_and_gradients_are_the_stock_ones_on_the_text_before_each_token(tmp_path):
    tokenizer = byte_tokenizer([" sun", " the"])
    trainer, stock, batch = job(tmp_path, tokenizer)
    assert stock.score.in_features < stock.config.hidden_size
    expected = stock_scores(stock, tokenizer, ["see" + text for text in TEXT_BEFORE])
    critic = trainer.method.critic
    values = critic.values(batch)
    assert values[0].tolist() == approx(expected.tolist(), abs=1e-5)
    assert values[1].tolist() == approx([expected.tolist()[0]] + [0] * 8, abs=1e-5)

    before = of_role(masters(trainer), "critic")
    critic.backward(batch, lambda values: {"loss": values.square().sum()})
    critic.step()
    after = masters(trainer)
    theirs = gradients_of(expected.square().sum() + expected[0] ** 2, stock, "critic")
    assert relative_error({k: before[k] - after[k] for k in before}, theirs) < 1e-4


def test_a_critic_token_that_reaches_past_the_policys_is_not_read(tmp_path):
    tokenizer = byte_tokenizer([" su", "nfl", "owers"])
    trainer, stock, batch = job(tmp_path, tokenizer)
    seen = ["", " su", " sunfl", " sunfl", " sunflowers"]
    seen += [" sunflowers ", " sunflowers ", " sunflowers é", " sunflowers é the"]
    assert all(whole.startswith(part) for part, whole in zip(seen, TEXT_BEFORE, strict=True))
    expected = stock_scores(stock, tokenizer, ["see" + text for text in seen])
    assert trainer.method.critic.values(batch)[0].tolist() == approx(expected.tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("template", "context"),
    [("{% for m in messages %}[{{ m.content }}]{% endfor %}", "[see]"), (None, "see\n\n")],
)
def test_a_conversation_reaches_the_critic_through_its_own_template(tmp_path, template, context):
    tokenizer = byte_tokenizer(template=template)
    policy_template = "{% for m in messages %}Q {{ m.content }} A{% endfor %}"
    trainer, stock, batch = job(
        tmp_path, tokenizer, [{"role": "user", "content": "see"}], policy_template
    )
    expected = stock_scores(stock, tokenizer, [context + text for text in TEXT_BEFORE])
    assert trainer.method.critic.values(batch)[0].tolist() == approx(expected.tolist(), abs=1e-5)


def test_text_beyond_a_short_critics_positions_keeps_its_last_value(tiny, tmp_path):
    tokenizer = byte_tokenizer()
    critic = write_with(tmp_path / "c", tokenizer, "opt", scalar=True, max_position_embeddings=12)
    trainer = build_trainer("ppo", tiny(), tmp_path, critic=critic)
    batch = Batch([Example([5], (Response([10, 11, 12, 13, 14]),), 1, {"prompt": "w5"})])
    texts = ["w5", "w5 w10", "w5 w10 w11", "w5 w10 w11 ", "w5 w10 w11 "]
    expected = stock_scores(stock_classifier(critic), tokenizer, texts)
    assert trainer.method.critic.values(batch)[0].tolist() == approx(expected.tolist(), abs=1e-5)


def test_a_policy_with_spare_embedding_rows_sends_its_critic_no_unknown_id(tiny, tmp_path):
    policy = tiny(vocab_size=64)
    options = {"tokenizer": tiny(), "critic": tiny(scalar=True), "log_samples": -1}
    figures, samples = build_trainer("ppo", policy, tmp_path, **options).step(1)
    assert max(token for sample in samples for token in sample["completion_ids"]) >= 50
    assert figures["critic_loss"] > 0


def test_the_critic_starts_from_its_option_else_the_reward_model_else_the_policy(tiny, tmp_path):
    named, reward_model = tiny(scalar=True, seed=1), tiny(scalar=True, seed=2)
    batch = Batch([Example([3, 4], (Response([5, 6]),))])
    for options, start in (
        ({"critic": named, "reward_model": reward_model}, named),
        ({"reward_model": reward_model}, reward_model),
    ):
        values = build_trainer("ppo", tiny(), tmp_path, **options).method.critic.values(batch)
        expected = stock_values(stock_classifier(start), [3, 4, 5])[1:]
        assert values[0].tolist() == approx(expected.tolist(), abs=1e-5)

    weights = masters(build_trainer("ppo", tiny(), tmp_path))
    assert not weights.pop("critic/score.weight").any()
    for name, weight in of_role(weights, "critic").items():
        assert torch.equal(weight, weights[name.replace("critic/", "policy/")])
