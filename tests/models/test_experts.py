"""Mixtures of experts against stock transformers, on one rank and on several."""

import copy

import pytest
import torch
from transformers import AutoConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts

from snugfit.errors import InputError
from snugfit.kernels import KernelPlan
from snugfit.kernels.formats import weight_format
from snugfit.models.experts import replace_stacks
from snugfit.models.linear import ForwardContext

from support.groups import on_ranks
from support.jobs import (
    PLAIN_STEP,
    assert_same_online_steps,
    build_trainer,
    job_options,
    relative_error,
    step_gradients,
)
from support.moe import MOE_FAMILIES, tiny_moe
from support.runs import trainer_on
from support.stock import gradients_of, sample_logprobs
from support.tiny import random_rows, stock_logprobs, stock_model, write_rows


def train_and_sample(ranks, sft, grpo):
    figures, gradients = step_gradients(trainer_on(ranks, "sft", sft))
    online, samples = trainer_on(ranks, "grpo", grpo).step(1)
    return figures["loss"], gradients, online["logprob_gap"], samples


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_loss_gradients_and_sampled_logprobs_match_stock(family, size, tiny, tmp_path):
    folder, rows = tiny_moe(tiny, family), random_rows(4)["responses"]
    shards, data = [f"shards={size}"], write_rows(tmp_path / "rows.jsonl", rows)
    sft = job_options("sft", folder, tmp_path, data=data, pin=shards, **PLAIN_STEP)
    pins = [*shards, "generate=shards"]
    grpo = job_options("grpo", folder, tmp_path / "grpo", pin=pins, max_response_tokens=5)
    (loss, gradients, gap, samples), *_ = on_ranks(size, train_and_sample, sft, grpo)

    model = stock_model(folder)
    ids = [[[int(word[1:]) for word in text.split()] for text in row.values()] for row in rows]
    expected = -torch.cat(
        [stock_logprobs(model, prompt, [*said, 1]) for prompt, said in ids]
    ).mean()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert relative_error(gradients, gradients_of(expected, model)) < 2e-5
    assert samples
    assert gap < 1e-5
    for sample, logprobs in zip(samples, sample_logprobs(model, samples), strict=True):
        assert sample["logprobs"] == pytest.approx(logprobs.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "family", "sizes"),
    [
        (GptOssExperts, "gpt_oss", {"num_local_experts": 4, "intermediate_size": 24}),
        (NemotronHExperts, "nemotron_h", {"n_routed_experts": 4, "moe_intermediate_size": 24}),
    ],
    ids=["biases, transposed and interleaved", "no gate"],
)
@pytest.mark.parametrize("spread", [4, 2], ids=["any experts", "all the same experts"])
def test_other_forms_of_experts_match_their_stock_loop(kind, family, sizes, spread):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, hidden_size=16, **sizes)
    config._experts_implementation = "eager"
    stock = kind(config)
    for weight in stock.parameters():
        torch.nn.init.normal_(weight)
    ours = copy.deepcopy(stock)
    replace_stacks(ours, ForwardContext(KernelPlan()))
    hidden, weights = torch.randn(9, 16, requires_grad=True), torch.rand(9, 2, requires_grad=True)
    chosen, slope = torch.rand(9, spread).argsort()[:, :2], torch.randn(9, 16)

    def results(experts):
        outputs, state = experts(hidden, chosen, weights), experts.state_dict(keep_vars=True)
        grads = torch.autograd.grad(outputs, [hidden, weights, *state.values()], slope)
        return dict(zip(["outputs", "hidden", "weights", *state], [outputs, *grads], strict=True))

    found = results(ours)
    found |= {k: v.mT for k, v in found.items() if v.ndim == 3 and stock.is_transposed}
    torch.testing.assert_close(found, results(stock), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("rank", [0, 4])
def test_experts_that_stream_park_and_run_in_chunks_give_the_same_steps(rank, tiny, tmp_path):
    folder = tiny_moe(tiny, "glm4_moe", num_hidden_layers=4)
    pins = ["mlp_chunks=3", "recompute_blocks=2", "pack_tokens=40"]
    pins += ["streamed=policy"] if rank else ["parked=policy", "streamed=reference"]
    options = PLAIN_STEP | {"lora_rank": rank, "beta": 0.1, "batch_size": 2}
    options |= {"max_response_tokens": 4, "samples_per_prompt": 4}
    ours, plain = (build_trainer("grpo", folder, tmp_path, pin=p, **options) for p in (pins, []))
    assert_same_online_steps(ours, plain)


def two_steps(ranks, options):
    trainer = trainer_on(ranks, "grpo", options)
    return [step_gradients(trainer, step) for step in (1, 2)][-1]


def test_quantised_experts_with_an_adapter_are_the_same_in_shards(tiny, tmp_path):
    folder = tiny_moe(tiny, "mixtral")
    options = PLAIN_STEP | {"lora_rank": 4, "quantize": "nf4", "max_response_tokens": 4}
    options = job_options("grpo", folder, tmp_path, **options)
    ((_, expected),) = on_ranks(1, two_steps, options)
    for generate in ("shards", "replica"):
        pins = {"pin": ["shards=3", f"generate={generate}"]}
        (figures, gradients), *_ = on_ranks(3, two_steps, options | pins)
        assert figures["logprob_gap"] < 1e-5
        assert relative_error(gradients, expected) < 1e-4


def test_quantised_experts_compute_with_their_rounded_weights(tiny, tmp_path):
    folder, nf4 = tiny_moe(tiny), weight_format("nf4")
    trainer = build_trainer("grpo", folder, tmp_path, lora_rank=4, quantize="nf4")
    stack = trainer.method.policy.trunk.backbone.blocks[0].mlp.experts.down_proj
    assert stack.weight.nbytes == 5 * 48 * 32 // 2
    model = stock_model(folder)
    for name, weight in model.named_parameters():
        if "_proj" in name:
            weight.data = nf4.unpack(nf4.pack(weight.data, weight.shape[-1]), torch.float32)
    _, samples = trainer.step(1)
    for sample, logprobs in zip(samples, sample_logprobs(model, samples), strict=True):
        assert sample["logprobs"] == pytest.approx(logprobs.tolist(), abs=1e-4)


def test_a_router_that_is_built_in_fp32_trains_in_bf16(tiny, tmp_path):
    folder = tiny_moe(tiny, "glm4_moe")
    exact, rounded = (
        step_gradients(build_trainer("sft", folder, tmp_path, precision=precision, **PLAIN_STEP))[1]
        for precision in ("fp32", "bf16")
    )
    assert relative_error(rounded, exact) < 0.2


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_experts_per_tok": 9}, "each token 9 experts, and has 5"),
        ({"num_experts_per_tok": 0}, "a token no experts"),
        ({"moe_intermediate_size": 0}, "no width"),
    ],
)
def test_experts_that_cannot_run_are_refused(changes, cause, tiny, tmp_path):
    with pytest.raises(InputError, match=cause):
        build_trainer("sft", tiny_moe(tiny, **changes), tmp_path)
