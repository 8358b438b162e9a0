"""What a run writes, and `snugfit export`, held to stock transformers and PEFT."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForSequenceClassification

from snugfit.chat.examples import Example, Response
from snugfit.cli.main import main
from snugfit.engine.batch import Batch
from snugfit.errors import InputError
from snugfit.export import shards
from snugfit.export.results import export_run

from support import faulty
from support.groups import on_ranks
from support.jobs import job_options
from support.runs import contents, exported, interrupted, metrics, run_on, saved_steps, trainer_on
from support.tiny import (
    EOS,
    random_rows,
    stock_greedy,
    stock_logprobs,
    stock_model,
    word_tokenizer,
    words,
    write_model,
    write_rows,
)

IDS = [5, 9, 14, 33, 7, 21]
TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"

_FRESH_PROCESS = """
import json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
folder, ids = sys.argv[1], torch.tensor([json.loads(sys.argv[2])])
model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
logprobs = model(ids).logits[0, :-1].float().log_softmax(-1)
found = {
    "dtype": str(model.dtype),
    "problems": [str(name) for names in report.values() for name in names],
    "template": AutoTokenizer.from_pretrained(folder).chat_template,
    "stops": model.generation_config.eos_token_id,
    "logprobs": logprobs.gather(1, ids.T[1:])[:, 0].tolist(),
    "imported": "snugfit" in sys.modules,
}
print(json.dumps(found))
"""


def trained_logprobs(ranks, method, options):
    """Of IDS, from the live model after the run's steps."""
    trainer = trainer_on(ranks, method, options)
    for step in range(1, options["steps"] + 1):
        trainer.step(step)
    batch = Batch([Example(IDS[:1], (Response(IDS[1:]),))])
    return trainer.models["policy"].logprobs(batch)[0]


def logprobs(model):
    with torch.no_grad():
        return stock_logprobs(model, IDS[:1], IDS[1:])


@pytest.mark.slow
def test_exported_from_two_ranks_twice_and_loaded_by_the_stock_library(tmp_path, monkeypatch):
    tokenizer = word_tokenizer()
    tokenizer.chat_template = TEMPLATE
    model = write_model(tmp_path / "base", tokenizer=tokenizer, tie_word_embeddings=True)
    changes = {"precision": "bf16", "stop_token": ["w49"], "lr": 0.01, "pin": ["shards=2"]}
    options = job_options("rloo", model, tmp_path, **changes)
    run, target = run_on(2, "rloo", options | {"steps": 1}), tmp_path / "exported"
    with monkeypatch.context() as small:
        small.setattr(shards, "SHARD_BYTES", 30_000)
        export_run(run, target, merge=False)
    assert len(list(target.glob("*.safetensors"))) > 1
    torch.testing.assert_close(logprobs(stock_model(target)), logprobs(stock_model(run / "model")))

    run_on(2, "rloo", options)
    assert main(["export", str(run), "--to", str(target)]) == 0
    assert {f.name: text for f, text in contents(target).items()} == {
        f.name: text for f, text in contents(run / "model").items()
    }
    command = [sys.executable, "-c", _FRESH_PROCESS, str(target), json.dumps(IDS)]
    found = json.loads(subprocess.run(command, capture_output=True, check=True, timeout=300).stdout)
    live, _ = on_ranks(2, trained_logprobs, "rloo", options)
    assert (live - logprobs(stock_model(model))).abs().max() > 0.5
    assert found == {
        "dtype": "torch.bfloat16",
        "problems": [],
        "template": TEMPLATE,
        "stops": [EOS, 49],
        "logprobs": pytest.approx(live.tolist(), abs=0.06),
        "imported": False,
    }


@pytest.mark.parametrize(("family", "size"), [("gpt2", 2), ("opt", 3), ("gemma2", 2)])
def test_in_fp32_the_exported_model_is_the_live_one(family, size, tiny, tmp_path):
    options = job_options("sft", tiny(family), tmp_path, lr=0.01, pin=[f"shards={size}"])
    run = run_on(size, "sft", options)
    export_run(run, tmp_path / "again", merge=False)
    live = on_ranks(size, trained_logprobs, "sft", options)[0]
    for folder in (run / "model", tmp_path / "again"):
        torch.testing.assert_close(logprobs(stock_model(folder)), live, rtol=0, atol=1e-5)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_adapter_and_its_merge_from_an_unfinished_run(family, tiny, tmp_path):
    options = job_options("sft", tiny(family), tmp_path, lora_rank=4, lr=0.02, save_every=2)
    run, target = interrupted(1, "sft", options | {"steps": 9}, 4), tmp_path / "exported"
    (live,) = on_ranks(1, trained_logprobs, "sft", options)
    assert (live - logprobs(stock_model(tiny(family)))).abs().max() > 0.1

    assert export_run(run, target, merge=False) == 2
    adapted = PeftModel.from_pretrained(stock_model(tiny(family)), target)
    torch.testing.assert_close(logprobs(adapted), live, rtol=0, atol=1e-5)

    export_run(run, target, merge=True)
    assert not list(target.glob("adapter*"))
    torch.testing.assert_close(logprobs(stock_model(target)), live, rtol=0, atol=1e-5)


def test_a_merged_reward_model_keeps_its_head(tiny, tmp_path):
    run = run_on(2, "reward", job_options("reward", tiny(), tmp_path, lora_rank=4, lr=0.02))
    export_run(run, tmp_path / "merged", merge=True)
    kind = AutoModelForSequenceClassification
    adapted = PeftModel.from_pretrained(kind.from_pretrained(tiny(), num_labels=1), run / "model")
    scores = [
        m(torch.tensor([IDS])).logits for m in (stock_model(tmp_path / "merged", kind), adapted)
    ]
    torch.testing.assert_close(*scores, rtol=0, atol=1e-5)


def test_answers_learnt_with_qlora_survive_the_merge(tiny, tmp_path):
    answers = {(5 + n, 11): [20 + n, 30 - n, 40 + n] for n in range(5)}
    rows = [{"prompt": words(q), "completion": " " + words(a)} for q, a in answers.items()]
    changes = {"lora_rank": 8, "quantize": "nf4", "lr": 0.01, "steps": 40, "batch_size": 5}
    data = write_rows(tmp_path / "rows.jsonl", rows)
    options = job_options("sft", tiny(), tmp_path, data=data, **changes)
    export_run(run_on(1, "sft", options), tmp_path / "merged", merge=True)
    merged = stock_model(tmp_path / "merged")
    for question, answer in answers.items():
        assert stock_greedy(merged, question, 9, {EOS}) == [*answer, EOS]
    (live,) = on_ranks(1, trained_logprobs, "sft", options)
    torch.testing.assert_close(logprobs(merged), live, rtol=0, atol=1e-4)


def test_fifty_rollouts_leave_the_frozen_base_bit_identical(tiny, tmp_path):
    changes = {"lora_rank": 4, "quantize": "nf4", "max_response_tokens": 2, "beta": 0, "steps": 50}
    (trainer,) = on_ranks(1, trainer_on, "rloo", job_options("rloo", tiny(), tmp_path, **changes))
    backbone = trainer.models["policy"].trunk.backbone
    before = {name: tensor.clone() for name, tensor in backbone.base_tensors().items()}
    assert torch.uint8 in {tensor.dtype for tensor in before.values()}
    assert sum(trainer.step(step)[0]["grad_norm"] > 0 for step in range(1, 51)) > 25
    torch.testing.assert_close(backbone.base_tensors(), before, rtol=0, atol=0, check_stride=True)


def test_export_needs_neither_the_runs_directory_nor_its_code_nor_its_data(
    tiny, tmp_path, monkeypatch
):
    project = tmp_path / "project"
    shutil.copytree(tiny(), project / "base")
    shutil.copy(faulty.__file__, project / "mine.py")
    monkeypatch.chdir(project)
    data = write_rows(Path("rows.jsonl"), random_rows()["responses"])
    Path("chat.jinja").write_text(TEMPLATE)
    changes = {"data": data, "lora_rank": 2, "chat_template": "chat.jinja"}
    run = run_on(1, "mine.py:Faulty", job_options("sft", "base", project, **changes))
    Path("mine.py").unlink()
    Path(data).unlink()

    monkeypatch.chdir(tmp_path)
    export_run("project/run", "merged", merge=True)
    adapted = PeftModel.from_pretrained(stock_model(tiny()), run / "model")
    torch.testing.assert_close(logprobs(stock_model("merged")), logprobs(adapted))
    assert Path("merged/chat_template.jinja").read_text() == TEMPLATE
    card = Path("merged/README.md").read_text()
    assert "mine.py:Faulty" in card
    assert "trained from `base`" in card
    assert str(project) not in card


def test_export_keeps_the_users_own_files_in_its_target(tiny, tmp_path):
    run, target = run_on(1, "sft", job_options("sft", tiny(), tmp_path)), tmp_path / "target"
    target.mkdir()
    for name in ("README.md", "adapter_notes.txt"):
        (target / name).write_text("mine")
    before = contents(target)
    export_run(run, target, merge=False)
    assert before.items() < contents(target).items()
    torch.testing.assert_close(exported(target), exported(run / "model"), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "config.json", "tokenizer.json"])
def test_export_leaves_another_model_alone(name, tiny, tmp_path):
    run, target = run_on(1, "sft", job_options("sft", tiny(), tmp_path)), tmp_path / "target"
    target.mkdir()
    (target / name).write_text("mine")
    with pytest.raises(InputError, match=f"holds a {name} that this run is not known"):
        export_run(run, target, merge=False)
    assert contents(target) == {target / name: b"mine"}


def test_without_regular_saves_an_export_is_of_the_last_step_or_refused(tiny, tmp_path):
    options = job_options("sft", tiny(), tmp_path, steps=4)
    assert saved_steps(interrupted(1, "sft", options | {"save_every": 1}, 2)) == [1]
    run = run_on(1, "sft", options | {"save_every": 0})
    assert export_run(run, tmp_path / "last", merge=False) == 4

    unsaved = run_on(1, "sft", options | {"save_every": 0, "output": tmp_path / "unsaved"})
    with pytest.raises(InputError, match="has finished, and kept no checkpoint"):
        export_run(unsaved, tmp_path / "last", merge=False)


def test_export_names_what_it_cannot_do(tiny, tmp_path):
    options = job_options("sft", tiny(), tmp_path)
    run, target = interrupted(1, "sft", options, 2), tmp_path / "target"
    with pytest.raises(InputError, match="is not a run folder"):
        export_run(tmp_path, target, merge=False)
    with pytest.raises(InputError, match="has no checkpoint yet"):
        export_run(run, target, merge=False)
    assert len(metrics(run_on(1, "sft", options))) == 2
    with pytest.raises(InputError, match="no adapter to --merge"):
        export_run(run, target, merge=True)
    with pytest.raises(InputError, match="the model that the run started from"):
        export_run(run, tiny(), merge=False)
    with pytest.raises(InputError, match="is a file"):
        export_run(run, options["data"], merge=False)
    assert not target.exists()
