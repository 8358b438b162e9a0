"""Losses and raw gradients against TRL's trainers, each reading the same rows in its own way."""

import pytest
from transformers import AutoTokenizer

from support.jobs import PLAIN_STEP, build_trainer, masters, relative_error, step_gradients
from support.stock import gradients_of, stock_classifier
from support.tiny import random_rows, stock_model, write_rows

trl = pytest.importorskip("trl")
Dataset = pytest.importorskip("datasets").Dataset

ROWS = random_rows(count=6)


def trl_step(kind, model, folder, rows, output, settings, **more):
    """The loss and gradient of `rows`, in their order, as one batch."""
    arguments = getattr(trl, f"{kind}Config")(
        output_dir=str(output),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        per_device_train_batch_size=len(rows),
        per_device_eval_batch_size=len(rows),
        **settings,
    )
    data = Dataset.from_list(rows)
    trainer = getattr(trl, f"{kind}Trainer")(
        model=model,
        args=arguments,
        train_dataset=data,
        eval_dataset=data,  # unlike the training set, it is never shuffled
        processing_class=AutoTokenizer.from_pretrained(folder),
        **more,
    )
    loss = trainer.compute_loss(trainer.model, next(iter(trainer.get_eval_dataloader())))
    return float(loss.detach()), gradients_of(loss, model)


def assert_same_step(trainer, step, loss, gradients):
    figures, ours = step_gradients(trainer, step)
    assert figures["loss"] == pytest.approx(loss, rel=1e-5)
    assert relative_error(ours, gradients) < 1e-4


def our_trainer(method, folder, rows, output, **options):
    data = write_rows(output / "rows.jsonl", rows)
    return build_trainer(
        method, folder, output, data=data, batch_size=len(rows), **PLAIN_STEP, **options
    )


def test_sft(tiny, tmp_path):
    rows = ROWS["responses"]
    theirs = trl_step("SFT", stock_model(tiny()), tiny(), rows, tmp_path, {})
    assert_same_step(our_trainer("sft", tiny(), rows, tmp_path), 1, *theirs)


@pytest.mark.parametrize("centring", [0, 0.1])
def test_reward(tiny, tmp_path, centring):
    folder, rows = tiny(scalar=True), ROWS["pairs"]
    if centring:
        rows = [row | {"margin": index / 4} for index, row in enumerate(rows)]
    settings = {"center_rewards_coefficient": centring or None}
    theirs = trl_step("Reward", stock_classifier(folder), folder, rows, tmp_path, settings)
    ours = our_trainer("reward", folder, rows, tmp_path, center_rewards=centring)
    assert_same_step(ours, 1, *theirs)


def move_away_from_the_reference(trainer, folder, towards):
    """At the start every log-ratio is zero, which hides most mistakes. Returns a stock twin."""
    optimizer, model = trainer.optimizers["policy"], stock_model(folder)
    for name, weight in stock_model(towards).state_dict().items():
        optimizer.state.write(
            "master", name, optimizer.state.read("master", name).lerp_(weight, 0.3)
        )
    model.load_state_dict({k.removeprefix("policy/"): v for k, v in masters(trainer).items()})
    return model


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        *(
            ({"loss_type": n}, {"loss_type": [n]})
            for n in ("sigmoid", "ipo", "hinge", "sigmoid_norm")
        ),
        ({"sft_weight": 0.5}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.5]}),
    ],
    ids=["sigmoid", "ipo", "hinge", "sigmoid_norm", "with sft"],
)
def test_dpo(tiny, tmp_path, options, settings):
    rows = ROWS["pairs"]
    ours = our_trainer("dpo", tiny(), rows, tmp_path, beta=0.3, **options)
    model = move_away_from_the_reference(ours, tiny(), tiny(seed=1))
    settings, reference = settings | {"beta": 0.3}, stock_model(tiny())
    theirs = trl_step("DPO", model, tiny(), rows, tmp_path, settings, ref_model=reference)
    assert_same_step(ours, 1, *theirs)


def test_kto(tiny, tmp_path):
    settings = {"beta": 0.3, "desirable_weight": 1.5, "undesirable_weight": 0.7}
    ours = our_trainer("kto", tiny(), ROWS["labelled"], tmp_path, **settings)
    model = move_away_from_the_reference(ours, tiny(), tiny(seed=1))
    examples = ours.data.training.of_step(1)
    ours.method.evaluate(examples)
    assert ours.metrics.take()["kl"] > 0.1, "the reference point must take part"
    rows, reference = [ROWS["labelled"][e.row - 1] for e in examples], stock_model(tiny())
    theirs = trl_step("KTO", model, tiny(), rows, tmp_path, settings, ref_model=reference)
    assert_same_step(ours, 1, *theirs)
