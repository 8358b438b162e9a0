"""LoRA on a base that never learnt its template's control tokens."""

import json
import math
from pathlib import Path

import pytest
import torch
from peft import PeftModel

from snugfit.chat.template import NAMED_TEMPLATES
from snugfit.export.results import export_run
from snugfit.job import adapting
from snugfit.job.prepare import resolve_for_plan

from support.jobs import job_options, train
from support.runs import (
    assert_same_run,
    checkpoints,
    config_of,
    exported,
    interrupted,
    metrics,
    only_the_cpu,  # noqa: F401
    run_on,
)
from support.subwords import byte_tokenizer, write_with
from support.tiny import stock_greedy, stock_logprobs, stock_model, write_rows

ADDED = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<|spare|>"]
START, END, THINK, THOUGHT, SPARE = range(260, 265)
CHATML = {"chat_template": "chatml", "lora_rank": 4, "max_prompt_tokens": None}


def write_base(folder, family="llama", *, learnt=False, template=None, **changes):
    """As in a real base, the rows of tokens that it never saw are all the same."""
    tokenizer = byte_tokenizer(template=template)
    tokenizer.add_tokens(ADDED, special_tokens=True)
    model = stock_model(write_with(folder, tokenizer, family, **changes))
    with torch.no_grad():
        for end in () if learnt else (model.get_input_embeddings(), model.lm_head):
            end.weight[START:] = end.weight[SPARE].clone()
    model.save_pretrained(folder)
    return str(folder)


def turn(role, content):
    return [{"role": role, "content": content}]


def chats(folder, reply="ok"):
    rows = [
        {"prompt": turn("user", f"{n}"), "completion": turn("assistant", reply)} for n in range(8)
    ]
    return write_rows(folder / "chats.jsonl", rows)


def prompt(text):
    tokenizer = byte_tokenizer(template=NAMED_TEMPLATES["chatml"])
    tokenizer.add_tokens(ADDED, special_tokens=True)
    asked = tokenizer.apply_chat_template(turn("user", text), add_generation_prompt=True)
    return [tokenizer.bos_token_id, *asked["input_ids"]]


def trained_ids(run):
    return json.loads(Path(run, "model/adapter_config.json").read_text())["trainable_token_indices"]


@pytest.mark.parametrize(("family", "size"), [("llama", 1), ("qwen2", 2)])
def test_it_learns_to_end_its_turn_and_peft_and_the_merge_agree(family, size, tmp_path):
    base = write_base(tmp_path / "base", family)
    changes = {"steps": 24, "lr": 5e-3, "pin": [f"shards={size}"], "eval_data": chats(tmp_path)}
    options = job_options("sft", base, tmp_path, data=chats(tmp_path), **CHATML, **changes)
    run = run_on(size, "sft", options)
    export_run(run, tmp_path / "merged", merge=True)
    tuned = PeftModel.from_pretrained(stock_model(base), run / "model")
    tokenizer = byte_tokenizer()
    reply = [*tokenizer.encode("ok", add_special_tokens=False), END]
    for model in (tuned, stock_model(tmp_path / "merged")):
        with torch.no_grad():
            found = torch.stack([stock_logprobs(model, prompt(f"{n}"), reply) for n in range(8)])
        assert -found.mean() == pytest.approx(metrics(run)[-1]["eval_loss"], abs=1e-4)
        # With the base's rows, five tokens would share this probability.
        assert found[:, -1].exp().min() > 0.8
        assert stock_greedy(model, prompt("9"), 8, [END])[-1] == END


@pytest.mark.parametrize(
    ("base", "changes", "reply", "expected"),
    [
        ({}, {}, "ok", [START, END]),
        ({}, {}, "<think>so</think>ok", [START, END, THINK, THOUGHT]),
        ({}, {}, "<|spare|>", [START, END]),
        ({}, {"chat_template": "tulu"}, "ok", None),
        ({"template": NAMED_TEMPLATES["chatml"]}, {"chat_template": None}, "ok", [START, END]),
        ({"eos_token_id": END}, {}, "ok", [START, END]),
        ({"eos_token_id": END, "learnt": True}, {}, "ok", None),
    ],
    ids=["base", "markers", "spelt", "plain", "shipped", "only declared", "chat model"],
)
def test_only_tokens_that_are_used_and_unlearnt_get_rows(base, changes, reply, expected, tmp_path):
    base = write_base(tmp_path / "base", "qwen2", **base)
    options = CHATML | changes | {"max_response_tokens": None}
    run = train("sft", base, tmp_path, data=chats(tmp_path, reply), steps=1, **options).output
    assert trained_ids(run) == expected


@pytest.mark.parametrize(("ending", "expected"), [("<|im_end|>", [END]), ("", None)])
def test_plain_strings_get_rows_if_they_are_rendered_chats(ending, expected, tmp_path):
    base = write_base(tmp_path / "base", "qwen2", template=NAMED_TEMPLATES["chatml"])
    data = write_rows(tmp_path / "plain.jsonl", [{"prompt": f"hi{ending}", "completion": "ok"}])
    assert trained_ids(train("sft", base, tmp_path, data=data, lora_rank=2).output) == expected


def test_the_plan_counts_the_rows_of_both_ends(tmp_path):
    options = job_options("sft", write_base(tmp_path), tmp_path, data=chats(tmp_path), **CHATML)
    job = resolve_for_plan(config_of("sft", options))[0].job
    trained = exported(run_on(1, "sft", options | {"steps": 1}) / "model")
    assert job.adapter_weights(job.policy) == sum(map(torch.numel, trained.values()))
    assert job.policy.replaced_weights == 2 * 2 * 48


def test_the_reference_stays_the_base_while_the_sampler_follows_the_rows(tmp_path):
    base = write_base(tmp_path / "base", "qwen2")
    data = write_rows(tmp_path / "asked.jsonl", [{"prompt": turn("user", "a")}] * 2)

    def odd(completion_ids):
        return [ids[0] % 2 for ids in completion_ids]

    options = CHATML | {"data": data, "reward": odd, "steps": 3, "lr": 1e-2}
    first, *_, last = metrics(train("rloo", base, tmp_path, **options).output)
    assert first["kl"] == pytest.approx(0, abs=1e-6)
    assert last["kl"] > 1e-3
    assert last["logprob_gap"] < 1e-5


def test_a_later_stage_keeps_the_rows_and_adds_those_it_needs(tmp_path):
    base = write_base(tmp_path / "base")
    first = train("sft", base, tmp_path / "a", data=chats(tmp_path), **CHATML).output
    pair = {"chosen": turn("assistant", "<think>a</think>b"), "rejected": turn("assistant", "c")}
    data = write_rows(tmp_path / "pairs.jsonl", [{"prompt": turn("user", "a")} | pair])
    options = {"data": data, "max_prompt_tokens": None, "lr": 0, "pin": ["reference=live"]}
    second = train("dpo", str(first / "model"), tmp_path / "b", **options).output
    assert metrics(second)[0]["loss"] == pytest.approx(math.log(2))
    assert trained_ids(second)["lm_head"] == [START, END, THINK, THOUGHT]
    name = "base_model.model.lm_head.token_adapter.trainable_tokens_delta"
    rows = exported(first / "model")[name], stock_model(base).lm_head.weight[THINK : THOUGHT + 1]
    assert torch.equal(exported(second / "model")[name], torch.cat(rows))


@pytest.mark.parametrize("has_rows", [True, False])
def test_a_run_resumes_with_the_rows_that_it_began_with(has_rows, tmp_path, monkeypatch):
    base, changes = write_base(tmp_path / "base"), {"data": chats(tmp_path), "save_every": 1}
    whole, split = (job_options("sft", base, tmp_path / n, **CHATML, **changes) for n in "ab")
    with monkeypatch.context() as earlier:
        if not has_rows:
            earlier.setattr(adapting, "unlearnt_tokens", lambda *_: [])
        run_on(1, "sft", whole)
        run = interrupted(1, "sft", split, 2)
    if not has_rows:  # as a checkpoint from before there were any
        path = checkpoints(run)[-1] / "manifest.json"
        manifest = json.loads(path.read_text())
        del manifest["state"]["trained_tokens"]
        path.write_text(json.dumps(manifest))
        export_run(run, tmp_path / "exported", merge=False)
    assert_same_run(run_on(1, "sft", split), whole["output"])
    assert bool(trained_ids(run)) == has_rows
