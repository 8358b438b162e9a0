"""One stage's model as the next one's input, and checkpoints from elsewhere."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file
from transformers import AutoTokenizer, GPTNeoXTokenizer

import snugfit
from snugfit.chat.examples import Example, Response
from snugfit.engine.batch import Batch
from snugfit.export.results import export_run

from support.jobs import ONLINE, build_trainer, masters, train
from support.stock import standalone_scores, stock_classifier
from support.subwords import byte_tokenizer, piece_tokenizer, write_with
from support.tiny import random_rows, stock_logprobs, stock_model, write_rows

PROBE = Batch([Example([3, 4], (Response([5, 6, 1]),))])


def assert_computes_as(model, folder):
    expected = stock_logprobs(stock_model(folder), [3, 4], [5, 6, 1]).tolist()
    assert model.logprobs(PROBE)[0].tolist() == approx(expected, abs=1e-5)


def assert_rewards_are_standalone_scores(trainer, folder):
    _, samples = trainer.step(1)
    expected = standalone_scores(folder, [s["prompt"] + s["completion"] for s in samples])
    assert len(set(expected)) > 1
    assert [sample["reward"] for sample in samples] == approx(expected, abs=1e-4)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_sft_then_reward_then_ppo(tiny, tmp_path, lora_rank):
    sft = train("sft", tiny(), tmp_path / "sft", lora_rank=lora_rank, lr=0.01)
    reward = train("reward", sft.model, tmp_path / "reward", lr=0.01)
    trainer = build_trainer("ppo", sft.model, tmp_path, reward=None, reward_model=reward.model)
    models = trainer.models
    assert len({id(model.trunk.backbone) for model in models.values()}) == (1 if lora_rank else 4)
    assert_computes_as(models["policy"], sft.model)
    scores = models["reward"].scores(PROBE)
    assert torch.equal(models["critic"].scores(PROBE), scores)

    assert_rewards_are_standalone_scores(trainer, reward.model)
    assert not torch.equal(models["critic"].scores(PROBE), scores)
    assert torch.equal(models["reward"].scores(PROBE), scores)
    assert_computes_as(models["reference"], sft.model)


def test_new_adapters_share_their_bases_with_the_frozen_models(tiny, tmp_path):
    options = {"lora_rank": 4, "reward_model": tiny(scalar=True, seed=1)}
    trainer = build_trainer("ppo", tiny(), tmp_path, **options)
    trunks = {role: model.trunk for role, model in trainer.models.items()}
    assert trunks["policy"] is trunks["reference"] is not trunks["reward"] is trunks["critic"]
    trainer.step(1)
    assert_computes_as(trainer.models["reference"], tiny())


def test_a_continued_adapter_keeps_its_rank(tiny, tmp_path):
    sft = train("sft", tiny(), tmp_path / "sft", lora_rank=4, steps=1)
    with pytest.raises(snugfit.InputError, match="is an adapter of rank 4"):
        build_trainer("dpo", sft.model, tmp_path, lora_rank=8)


def test_a_lora_reward_model_keeps_its_head(tiny, tmp_path):
    trainer = build_trainer("reward", tiny(), tmp_path, lora_rank=4, lr=0.02)
    for step in (1, 2):
        trainer.step(step)
    examples = trainer.data.training.examples[:4]
    expected = trainer.method.policy.scores(Batch(examples)).tolist()
    texts = [
        row["prompt"] + row[s] for row in random_rows()["pairs"][:4] for s in ("chosen", "rejected")
    ]

    adapter = train("reward", tiny(), tmp_path, lora_rank=4, lr=0.02).model
    merged = tmp_path / "merged"
    export_run(tmp_path / "run", merged, merge=True)
    assert len(set(expected)) == 8
    for folder in (adapter, merged):
        for seed in (1, 2):
            torch.manual_seed(seed)
            assert standalone_scores(folder, texts) == approx(expected, abs=1e-4)
            user = build_trainer("rloo", tiny(), tmp_path, reward_model=folder, seed=seed)
            ours = user.models["reward"].scores(Batch(examples))
            assert ours.tolist() == approx(expected, abs=1e-4)


@pytest.mark.parametrize("method", ONLINE)
def test_a_reward_model_with_no_head_is_refused(tiny, tmp_path, method):
    with pytest.raises(snugfit.InputError, match="has no reward head"):
        train(method, tiny(), tmp_path, reward_model=tiny(seed=1))


def with_undeclared_start_token():
    tokenizer = byte_tokenizer()
    tokenizer.bos_token = None
    return tokenizer


def as_pythias():
    """Its class builds a new post-processor whenever it is loaded."""
    vocabulary = byte_tokenizer().get_vocab()
    return GPTNeoXTokenizer(vocabulary, [], eos_token="<eos>", pad_token="<pad>")


TOKENIZERS = {
    "pythia": ("gpt_neox", as_pythias),
    "gpt2": ("gpt2", lambda: AutoTokenizer.from_pretrained("openai-community/gpt2")),
    "smollm2": (
        "llama",
        lambda: AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"),
    ),
    "start token": ("llama", piece_tokenizer),
    "undeclared start token": ("llama", with_undeclared_start_token),
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_reward_model_sees_the_same_ids_in_training_and_after_reloading(tiny, tmp_path, name):
    family, make = TOKENIZERS[name]
    tokenizer = make()
    config = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    if family == "gpt_neox":  # it does not read these, and a tiny model has them by default
        config |= {"num_key_value_heads": None, "head_dim": None}
    model = write_with(tmp_path / "base", tokenizer, family, num_hidden_layers=1, **config)
    row = {"prompt": "The sun", "chosen": "flower grows.", "rejected": " sets "}
    data = write_rows(tmp_path / "pairs.jsonl", [row])
    options = {"data": data, "lr": 0, "optimizer": "sgd", "max_response_tokens": 20}
    trainer = build_trainer("reward", model, tmp_path, **options)
    (example,) = trainer.data.training.examples
    trained_on = [[*example.prompt, *response.ids] for response in example.responses]
    texts = [row["prompt"] + row[side] for side in ("chosen", "rejected")]
    assert trained_on == [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts]

    folder = train("reward", model, tmp_path, steps=1, save_every=0, **options).model
    reloaded = AutoTokenizer.from_pretrained(folder)
    assert reloaded(texts)["input_ids"] == trained_on
    assert reloaded.chat_template == tokenizer.chat_template
    assert reloaded.special_tokens_map == tokenizer.special_tokens_map
    scores = trainer.method.policy.scores(Batch([example])).tolist()
    assert standalone_scores(folder, texts) == approx(scores, abs=1e-5)

    user = build_trainer("rloo", tiny(), tmp_path, reward=None, reward_model=folder, batch_size=1)
    scoring = user.spec.renderers["reward"].scoring
    assert [scoring(row["prompt"], row[side]) for side in ("chosen", "rejected")] == trained_on
    assert_rewards_are_standalone_scores(user, folder)


def as_pickles(source, folder, rename=str, parts=1, **saving):
    """A copy of a model with its weights in PyTorch's own format."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    weights = {rename(k): v for k, v in load_file(Path(source, "model.safetensors")).items()}
    files = (
        [f"pytorch_model-{part}.bin" for part in range(parts)]
        if parts > 1
        else ["pytorch_model.bin"]
    )
    homes = {name: files[index % parts] for index, name in enumerate(weights)}
    for file in files:
        torch.save({k: v for k, v in weights.items() if homes[k] == file}, folder / file, **saving)
    if parts > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


@pytest.mark.parametrize(
    "form", [{}, {"parts": 2}, {"_use_new_zipfile_serialization": False}], ids=["one", "two", "old"]
)
def test_bin_weights_load(tiny, tmp_path, form):
    folder = as_pickles(tiny(), tmp_path / "model", **form)
    assert_computes_as(build_trainer("sft", folder, tmp_path).method.policy, tiny())


def test_bin_weights_that_would_run_code_are_refused(tiny, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return Path.mkdir, (tmp_path / "made",)

    folder = as_pickles(tiny(), tmp_path / "model")
    torch.save({"weight": MakesAFolder()}, folder / "pytorch_model.bin")
    with pytest.raises(snugfit.InputError, match="cannot be read safely"):
        build_trainer("sft", folder, tmp_path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("backbone", ["rwtransformer.", "rwtranrsformer."])
def test_a_deepspeed_chat_reward_model_scores_and_starts_the_critic(tiny, tmp_path, backbone):
    """Its folder has the base model's config, and a tokenizer's vocabulary files and no more."""
    tokenizer = byte_tokenizer([" w1"])
    stock = write_with(tmp_path / "stock", tokenizer, "opt", scalar=True)
    folder = as_pickles(
        stock, tmp_path / "chat", lambda k: k.replace("model.", backbone).replace("score", "v_head")
    )
    for file in folder.glob("tokenizer*"):
        file.unlink()
    tokenizer.backend_tokenizer.model.save(str(folder))
    vocabulary = json.loads((folder / "vocab.json").read_text())
    vocabulary["<|endoftext|>"] = vocabulary.pop("<eos>")
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    config = json.loads((folder / "config.json").read_text())
    config = {k: v for k, v in config.items() if "label" not in k}
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["OPTForCausalLM"]}))

    trainer = build_trainer("ppo", tiny(), tmp_path, reward=None, reward_model=folder)
    model, theirs = stock_classifier(stock), AutoTokenizer.from_pretrained(folder)
    assert torch.equal(masters(trainer)["critic/score.weight"], model.score.weight)
    _, samples = trainer.step(1)
    texts = [theirs.encode(sample["prompt"] + sample["completion"]) for sample in samples]
    expected = [model(torch.tensor([ids])).logits.item() for ids in texts]
    assert [sample["reward"] for sample in samples] == approx(expected, abs=1e-4)


def test_a_reward_model_is_refused_as_a_policy(tiny, tmp_path):
    with pytest.raises(snugfit.InputError, match=r"lm_head\.weight\. Is it a reward model"):
        build_trainer("sft", tiny(scalar=True), tmp_path)
