"""That training learns what it is meant to."""

from statistics import mean

import pytest

from support.jobs import ONLINE, build_trainer, train
from support.subwords import byte_tokenizer, write_with
from support.tiny import EOS, stock_greedy, stock_model, word_tokenizer, write_model, write_rows

QUICK = {"batch_size": 4, "samples_per_prompt": 8, "max_response_tokens": 4, "lr": 1e-2}


def assert_reward_rises(trainer, steps):
    rewards = [trainer.step(step)[0]["reward"] for step in range(1, steps + 1)]
    assert 0.1 < rewards[0] < 0.3
    assert mean(rewards[-3:]) > 0.8, rewards


@pytest.mark.parametrize("method", ONLINE)
def test_an_online_method_raises_a_toy_reward(tiny, tmp_path, method):
    model = tiny(num_hidden_layers=1)
    assert_reward_rises(build_trainer(method, model, tmp_path, steps=30, **QUICK), 30)


def test_ppo_learns_with_a_critic_of_another_vocabulary(tiny, tmp_path):
    tokenizer = byte_tokenizer([" w1", " w2"])
    critic = write_with(tmp_path / "critic", tokenizer, "opt", scalar=True, num_hidden_layers=1)
    model = tiny(num_hidden_layers=1)
    trainer = build_trainer("ppo", model, tmp_path, steps=30, critic=critic, **QUICK)
    assert trainer.spec.role("critic").retokenises
    assert_reward_rises(trainer, 30)


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("method", ["reward", "dpo"])
def test_preferences_carry_over_to_held_out_pairs(tiny, tmp_path, method, lora_rank):
    def pairs(name, prompts):
        rows = [{"prompt": f"w{i}", "chosen": " w3 w5", "rejected": " w4 w5"} for i in prompts]
        return write_rows(tmp_path / name, rows)

    files = {"data": pairs("seen", range(6, 30)), "eval_data": pairs("unseen", range(30, 50))}
    trainer = build_trainer(
        method, tiny(), tmp_path, lora_rank=lora_rank, lr=5e-3, steps=12, **files
    )
    before = trainer.evaluate()
    for step in range(1, 13):
        trainer.step(step)
    after = trainer.evaluate()
    assert after["eval_accuracy"] == pytest.approx(1)
    assert after["eval_loss"] < 0.7 * before["eval_loss"]


def test_generation_stops_by_itself_though_pad_is_the_stop_token(tmp_path):
    tokenizer = word_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.chat_template = (
        "{% for m in messages %}{{ 'w40' if m.role == 'user' else 'w41' }} {{ m.content }} <eos> "
        "{% endfor %}{% if add_generation_prompt %}w41 {% endif %}"
    )
    model = write_model(tmp_path / "model", tokenizer=tokenizer, pad_token_id=EOS)
    rows = [
        {"messages": [{"role": "user", "content": ask}, {"role": "assistant", "content": reply}]}
        for ask, reply in (("w3", "w5"), ("w4 w4", "w6 w7 w8 w9 w10"))
    ]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    result = train("sft", model, tmp_path, data=data, steps=25, lr=1e-2, save_every=0)
    trained = stock_model(result.model)
    assert stock_greedy(trained, [40, 3, EOS, 41], 20, [EOS]) == [5, EOS]
    assert stock_greedy(trained, [40, 4, 4, EOS, 41], 20, [EOS]) == [6, 7, 8, 9, 10, EOS]

    sampler = build_trainer("grpo", result.model, tmp_path / "next", data=data, temperature=0.5)
    figures, _ = sampler.step(1)
    assert (figures["finished"], figures["response_tokens"]) == (1, 4)
