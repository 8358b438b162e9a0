"""Methods and preference losses from a user's file."""

import json
import math
import re
import shutil
import textwrap
from pathlib import Path

import pytest
from pytest import approx

import snugfit

from support.groups import on_ranks
from support.jobs import (
    PLAIN_STEP,
    build_trainer,
    job_options,
    relative_error,
    step_gradients,
    train,
)
from support.runs import trainer_on
from support.stock import gradients_of, sample_logprobs
from support.tiny import random_rows, stock_model, write_rows

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "reinforce.py"
REINFORCE = f"{EXAMPLE}:Reinforce"


def own_file(folder, source, name):
    path = folder / "own.py"
    path.write_text("import snugfit\n" + textwrap.dedent(source))
    return f"{path}:{name}"


def test_the_example_is_short_and_uses_only_public_names():
    source = EXAMPLE.read_text()
    assert len(source.splitlines()) < 60 and "from snugfit" not in source
    assert set(re.findall(r"snugfit\.(\w+)", source)) <= set(snugfit.__all__)


def test_the_example_is_planned_like_rloo(tiny):
    options = {"model": tiny(), "hardware": "2xH100-80GB", "samples_per_prompt": 4}
    plan = snugfit.plan(REINFORCE, **options)
    assert plan.fits and plan.peak_bytes == snugfit.plan("rloo", **options).peak_bytes


def test_the_example_follows_the_policy_gradient(tiny, tmp_path):
    trainer = build_trainer(REINFORCE, tiny(), tmp_path, **PLAIN_STEP, baseline_decay=0.5)
    trainer.method.state["baseline"] = 0.75
    _, samples = build_trainer(REINFORCE, tiny(), tmp_path).step(1)
    _, gradients = step_gradients(trainer)
    model, rewards = stock_model(tiny()), [sample["reward"] for sample in samples]
    pairs = zip(rewards, sample_logprobs(model, samples), strict=True)
    loss = -sum((reward - 0.75) * logprobs.sum() for reward, logprobs in pairs) / 4
    assert relative_error(gradients, gradients_of(loss, model)) < 1e-4
    assert trainer.method.state["baseline"] == approx((0.75 + sum(rewards) / 4) / 2)


def test_the_example_has_the_same_gradient_when_sharded(tiny, tmp_path):
    def gradients(ranks, options):
        return step_gradients(trainer_on(ranks, method, options))[1]

    method, options = REINFORCE, job_options(REINFORCE, tiny(), tmp_path, **PLAIN_STEP)
    (alone,) = on_ranks(1, gradients, options)
    for sharded in on_ranks(2, gradients, options | {"pin": "shards=2"}):
        assert relative_error(sharded, alone) < 1e-5


def test_the_example_resumes_exactly(tiny, tmp_path):
    whole = train(REINFORCE, tiny(), tmp_path / "whole", steps=4)
    train(REINFORCE, tiny(), tmp_path / "parts", steps=2)
    parts = train(REINFORCE, tiny(), tmp_path / "parts", steps=4)
    baselines = [line["baseline"] for line in whole.metrics]
    assert [line["baseline"] for line in parts.metrics] == baselines and len(set(baselines)) > 2
    weights = [(run.model / "model.safetensors").read_bytes() for run in (whole, parts)]
    assert weights[0] == weights[1]
    assert json.loads((parts.model / "config.json").read_text())["model_type"] == "llama"


def test_an_own_offline_method(tiny, tmp_path):
    source = """
        class Options(snugfit.MethodOptions):
            rows = "responses"

        class Own(snugfit.Method):
            Options = Options

            def step(self, examples):
                batch = snugfit.Batch(examples)
                tokens = int(batch.lengths.sum())
                self.policy.backward(batch, lambda logprobs: {"loss": -logprobs.sum() / tokens})
                self.policy.step()
    """
    data = write_rows(tmp_path / "data.jsonl", random_rows()["responses"])
    own, sft = (
        train(method, tiny(), tmp_path / name, data=data, eval_data=data, reward=None).metrics[-1]
        for name, method in (("own", own_file(tmp_path, source, "Own")), ("sft", "sft"))
    )
    assert own["loss"] == approx(sft["loss"])
    assert own["eval_loss"] == approx(sft["eval_loss"], rel=0.02)  # averaged by rows, not tokens


def test_a_new_preference_loss_is_one_function(tiny, tmp_path):
    source = """
        def exponential(pairs, options):
            return (options.margin - options.beta * pairs.gap()).exp()
    """
    loss = own_file(tmp_path, source, "exponential")
    losses = [m["loss"] for m in train("dpo", tiny(), tmp_path, loss_type=loss, margin=1).metrics]
    assert losses[0] == approx(math.e) and losses[1] < losses[0]


def test_a_preference_loss_must_give_a_value_for_each_pair(tiny, tmp_path):
    loss = own_file(tmp_path, "def mean(pairs, options): return pairs.gap().mean()", "mean")
    with pytest.raises(snugfit.InputError, match="one loss for each pair"):
        train("dpo", tiny(), tmp_path, loss_type=loss)


DISTILL = """
    from dataclasses import dataclass

    @dataclass(frozen=True)
    class Options(snugfit.MethodOptions):
        model_options = ("teacher",)
        teacher: str = snugfit.option("", "The model to imitate.")

    class Distill(snugfit.Method):
        Options = Options

        @classmethod
        def declare_models(cls, options):
            return {"teacher": snugfit.DeclaredModel(options.teacher)}

        def step(self, examples):
            batch = self.sample(examples)
            teacher = self.context.language_models["teacher"].logprobs(batch)
            self.policy.backward(batch, reverse_kl, teacher=teacher)
            self.policy.step()
            self.score(batch)

    def reverse_kl(logprobs, teacher):
        return {"loss": ((logprobs.detach() - teacher) * logprobs).sum()}
"""


@pytest.mark.parametrize("pin", [None, "parked=teacher", "streamed=teacher"])
def test_a_teacher_is_one_declaration(tiny, tmp_path, pin):
    method, teacher = own_file(tmp_path, DISTILL, "Distill"), tiny("qwen2")
    trainer = build_trainer(method, tiny(), tmp_path, teacher=teacher, pin=pin, **PLAIN_STEP)
    assert (list(trainer.models), list(trainer.optimizers)) == (["policy", "teacher"], ["policy"])
    _, samples = build_trainer(method, tiny(), tmp_path, teacher=teacher).step(1)
    _, gradients = step_gradients(trainer)
    model = stock_model(tiny())
    both = (sample_logprobs(each, samples) for each in (model, stock_model(teacher)))
    loss = sum(((own - other).detach() * own).sum() for own, other in zip(*both, strict=True))
    assert relative_error(gradients, gradients_of(loss, model)) < 1e-4


def test_a_teacher_is_planned_and_quantised_like_any_frozen_model(tiny, tmp_path):
    method = own_file(tmp_path, DISTILL, "Distill")
    options = {"model": tiny(), "hardware": "1xH100-80GB"}
    teacher = ROOT / "benchmarks" / "models" / "llama-3.1-8b"
    plain, quantised = (
        snugfit.plan(method, teacher=str(teacher), quantize=kind, **options)
        for kind in (None, "nf4")
    )
    assert plain.peak_bytes > 16e9 > 10e9 > quantised.peak_bytes


def test_a_run_follows_its_teacher_by_content(tiny, tmp_path):
    method = own_file(tmp_path, DISTILL, "Distill")
    train(method, tiny(), tmp_path, teacher=tiny("qwen2"), steps=1)
    moved = shutil.copytree(tiny("qwen2"), tmp_path / "moved")
    assert len(train(method, tiny(), tmp_path, teacher=str(moved), steps=2).metrics) == 2
    with pytest.raises(snugfit.InputError, match="is not the teacher that this run had"):
        train(method, tiny(), tmp_path, teacher=tiny("qwen3"), steps=3)


def test_a_teacher_with_another_vocabulary_is_refused(tiny, tmp_path):
    method = own_file(tmp_path, DISTILL, "Distill")
    with pytest.raises(snugfit.InputError, match="teacher reads the policy's tokens"):
        train(method, tiny(vocab_size=200), tmp_path, teacher=tiny())


def test_options_named_beta_and_critic_bring_their_models(tiny, tmp_path):
    source = """
        from dataclasses import dataclass

        @dataclass(frozen=True)
        class Options(snugfit.MethodOptions):
            beta: float = snugfit.option(0.1, "A weight.")
            critic: str | None = snugfit.option(None, "A folder.")

        class Own(snugfit.Method):
            Options = Options

            def step(self, examples):
                batch = self.sample(examples)
                self.log_ratios(batch, self.policy.logprobs(batch))
                self.critic.backward(batch, lambda values: {"loss": -values.sum()})
                self.critic.step()
                self.log(value=self.critic.values(batch).sum())
    """
    method, pin = own_file(tmp_path, source, "Own"), ["parked=reference", "host_optimizer=critic"]
    trainer = build_trainer(method, tiny(), tmp_path, critic=tiny("qwen2"), pin=pin)
    metrics, _ = trainer.step(1)
    assert metrics["kl"] == 0 and metrics["critic_loss"] == 0 and metrics["value"] > 0
    assert {key.split("/")[0] for key in trainer.state_tensors()} == {"policy", "critic"}
    assert trainer.spec.sources["critic"].model.config.model_type == "qwen2"


def declaring(models):
    return f"""
        class Own(snugfit.Method):
            declare_models = classmethod(lambda cls, options: {models})
            def step(self, examples): ...
    """


def stepping(statement):
    return f"""
        class Own(snugfit.Method):
            def step(self, examples):
                batch = self.sample(examples)
                {statement}
    """


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("Own = 3", "not a subclass of snugfit.Method"),
        ("class Owl: ...", "defines no Own. Did you mean Owl"),
        ("1 / 0", "fails to import. ZeroDivisionError"),
        ("class Own(snugfit.Method): ...", "has no step method"),
        (
            """
            class Own(snugfit.Method):
                class Options(snugfit.MethodOptions):
                    size: int = snugfit.option(1, "A size.")
                def step(self, examples): ...
            """,
            "need @dataclass",
        ),
        (stepping("self.reference.logprobs(batch)"), "need a beta above 0"),
        (stepping("self.critic.values(batch)"), "need a critic option"),
        (stepping("self.policy.backward(batch, lambda p: p.sum())"), "must return a dictionary"),
        (stepping("self.policy.backward(batch, lambda p: {'loss': p})"), "must be a scalar"),
        (stepping("self.policy.backward(batch, max, x=batch.mask[1:])"), "x has 3 rows for 4"),
        (declaring("{'reward2': snugfit.DeclaredModel()}"), "cannot declare a model as 'reward2'"),
        (declaring("{'a/b': snugfit.DeclaredModel()}"), "cannot declare a model as 'a/b'"),
        (declaring("{'a': snugfit.DeclaredModel(head='lm')}"), "tokens, scalar or values"),
    ],
    ids=range(13),
)
def test_a_mistake_in_an_own_method_is_named(tiny, tmp_path, source, message):
    with pytest.raises(snugfit.InputError, match=message):
        train(own_file(tmp_path, source, "Own"), tiny(), tmp_path)


def test_a_methods_own_metric_takes_the_place_of_the_runs(tiny, tmp_path):
    source = """
        class Own(snugfit.Method):
            def step(self, examples):
                batch = self.sample(examples)
                self.score(batch)
                self.log(reward_std=-2)
                self.policy.backward(batch, lambda x: {"loss": x.sum(), "entropy": x.sum() * 0})
                self.policy.step()
    """
    line, _ = build_trainer(own_file(tmp_path, source, "Own"), tiny(), tmp_path).step(1)
    assert (line["reward_std"], line["entropy"]) == (-2, 0)


def test_an_own_option_with_a_shared_ones_name_is_refused(tmp_path):
    source = """
        import dataclasses

        class Own(snugfit.Method):
            @dataclasses.dataclass(frozen=True)
            class Options(snugfit.MethodOptions):
                patience: int = snugfit.option(3, "Its own.")

            def step(self, examples): ...
    """
    with pytest.raises(snugfit.InputError, match="declare patience, which snugfit has"):
        snugfit.plan(own_file(tmp_path, source, "Own"), model="unread")
