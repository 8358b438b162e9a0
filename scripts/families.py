"""Check every causal family of the installed transformers, and write the manual's table of them.

    nice python scripts/families.py                 all that have no result yet, then the table
    nice python scripts/families.py mamba bloom     these again
    nice python scripts/families.py --failures      those again that were not right

A tiny model of each is saved as the hub would ship it. snugfit samples from it, takes a step and
exports, with and without LoRA, and stock transformers repeats that.
The status is 1 if any result was wrong.
"""

import argparse
import gc
import io
import json
import multiprocessing
import os
import sys
import tempfile
import textwrap
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MULTIMODAL_LM_MAPPING, AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

import snugfit
from snugfit.cache import cache_folder
from snugfit.errors import first_line
from snugfit.models.shrinking import VOCABULARY, narrowed, shrink, small_model

FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
TABLE = Path(__file__).parents[1] / "docs/families.md"
TOLERANCE = 1e-3
RATE = 0.02
PROMPTS = ["w5 w9 w4 w17 w8 w8 w30 w21 w6", "w11 w14"]
STOP_TOKENS = ["w7", "w12", "w20", "w33", "w41"]  # so that a prompt's samples end apart
RIGHT = ("packed", "general")
UNCACHED = "without a cache"

# What makes a family's default config a decoder, or one that its own code can run.
DECODER = {"is_decoder": True, "causal": True, "is_encoder_decoder": False}
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256}
INDEXER |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
SHARING = [f"{kind}_attention" for kind in ("sliding", "sliding", "full", "sliding", "full")]
ROPE = {"rope_type": "default", "rope_theta": 1e4}
SETTINGS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": EXPERTS,
    "dory": {"num_hidden_layers": 4, "n_input_layers": 1, "n_output_layers": 1},
    "dots1": EXPERTS,
    # At its own depth, a random one of these magnifies stock's own rounding past the tolerance.
    "gemma3n_text": {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "layer_types": SHARING},
    "zamba2": {"num_hidden_layers": 4, "layers_block_type": ["mamba", "hybrid"] * 2},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2": {"full_attn_idxs": [1]},
    "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "minicpm3": {"scale_emb": 1},  # or its tied head is sure of each token, and learns nothing
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": INDEXER},
    "qwen4_exp_text": INDEXER,
    "xmod": {"default_language": "en_XX"},
    # These only save time, where no rule finds fewer layers.
    "hrm_text": {"num_layers_per_stack": 1},
    "inkling2_loop_text": {"loop_layer_index_end": 12, "loop_num_passes": 2},
    "longcat_flash": {"num_layers": 2},
    "minimax": {"num_hidden_layers": 2},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
}


class Likelihood(snugfit.Method):
    """Makes its own samples likelier, which is a loss that stock transformers can repeat."""

    def step(self, examples: Sequence[snugfit.Example]) -> None:
        batch = self.sample(examples)
        self.score(batch)
        count = int(batch.lengths.sum())
        self.policy.backward(batch, lambda logprobs: {"loss": -logprobs.sum() / count})
        self.policy.step()


def no_reward(completions: Sequence[str], **_: Any) -> list[float]:
    return [0.0] * len(completions)


def write_tiny(family: str, folder: Path) -> Any:
    """Returns the stock model, as it loads from the folder."""
    config = AutoConfig.for_model(family, **SETTINGS.get(family, {}))
    vars(config).update({key: value for key, value in DECODER.items() if hasattr(config, key)})
    text = config.get_text_config()
    if text is config:
        config, kind = shrink(config), MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    else:
        kind = MODEL_FOR_MULTIMODAL_LM_MAPPING.get(type(config), None)
        kind = kind or MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        config = narrowed(config, 1)
        config.text_config = shrink(text)
    small_model(lambda: kind._from_config(config, dtype=torch.float32)).save_pretrained(folder)

    words = {f"w{token}": token for token in range(VOCABULARY - 2)}
    core = Tokenizer(models.WordLevel(words, unk_token="w2"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="w0")
    tokenizer.save_pretrained(folder)
    return load_stock(kind, folder)


def load_stock(kind: Any, folder: Path) -> Any:
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def stock_logprobs(model: Any, prompt: list[int], completion: list[int]) -> Tensor:
    ids = torch.tensor([prompt + completion])
    logits = model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1]
    return logits.float().log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0]


def check(family: str, folder: Path) -> tuple[str, str]:
    """The outcome, which is the path that the family took if all was right, and a remark."""
    try:
        stock = write_tiny(family, folder / "tiny")
        with torch.no_grad():
            assert stock_logprobs(stock, [5, 9, 4], [17, 8]).isfinite().all(), "not finite"
    except Exception as error:
        traceback.print_exc()
        return "no stock model", first_line(error)

    options: dict[str, Any] = {
        "model": str(folder / "tiny"),
        "data": [{"prompt": prompt} for prompt in PROMPTS],
        "reward": no_reward,
        "stop_token": STOP_TOKENS,
        "steps": 1,
        "save_every": 0,
        "batch_size": 2,
        "samples_per_prompt": 2,
        "max_prompt_tokens": 9,
        "max_response_tokens": 5,
        "precision": "fp32",
        "optimizer": "sgd",
        "lr": RATE,
        "max_grad_norm": 0,
        "pin": ["recompute_blocks=1"],
    }
    for name, rank in (("whole", 0), ("adapter", 2)):
        method, output = f"{__file__}:Likelihood", folder / name
        try:
            result = snugfit.train(method, output=str(output), lora_rank=rank, **options)
        except snugfit.InputError as error:
            traceback.print_exc()
            return "refused", str(error).rpartition("cannot run: ")[2].replace(str(folder), "")
        samples = list(map(json.loads, (output / "samples.jsonl").read_text().splitlines()))
        if not (gap := repeat_step(stock, samples)) < TOLERANCE:
            return "wrong", f"sampled log-probabilities differ by {gap:.2g}"
        steps = (adapter_steps if rank else whole_steps)(stock, result.model)
        ours, theirs = (
            torch.cat([step.flatten() for step in each]) for each in zip(*steps, strict=True)
        )
        if not (error := float((ours - theirs).norm() / theirs.norm())) < TOLERANCE:
            return "wrong", f"the {name} export's step differs by {error:.2%}"

    plan = json.loads((output / "plan.json").read_text())
    if not plan["general"]:
        return "packed", ""
    return "general", UNCACHED if "cache cannot be used" in plan["notes"][0] else ""


def repeat_step(stock: Any, samples: list[dict[str, Any]]) -> float:
    """Leaves the gradient of the samples' likelihood. Returns the largest gap to the sampler."""
    expected = torch.cat(
        [stock_logprobs(stock, each["prompt_ids"], each["completion_ids"]) for each in samples]
    )
    for weight in stock.parameters():
        weight.grad = torch.zeros_like(weight)
    expected.mean().backward()
    sampled = torch.tensor([logprob for each in samples for logprob in each["logprobs"]])
    return float((sampled - expected.detach()).abs().max())


def whole_steps(stock: Any, export: Path) -> Iterator[tuple[Tensor, Tensor]]:
    """How each weight moved, and how it should have."""
    exported = load_stock(type(stock), export)
    for name, weight in stock.named_parameters():
        yield (exported.get_parameter(name) - weight).detach(), RATE * weight.grad


def adapter_steps(stock: Any, export: Path) -> Iterator[tuple[Tensor, Tensor]]:
    """From zero, LoRA's B moves by its layer's gradient times A and the scale, which is 2."""
    tensors = load_file(export / "adapter_model.safetensors")
    for name, layer in stock.named_modules():
        lora_A, lora_B = (tensors.get(f"base_model.model.{name}.lora_{k}.weight") for k in "AB")
        if lora_A is not None and hasattr(layer, "weight"):
            gradient = layer.weight.grad.T if isinstance(layer, Conv1D) else layer.weight.grad
            yield lora_B, RATE * 2 * gradient @ lora_A.T


def check_apart(family: str, results: Path, timeout: float) -> None:
    """In a fork, which imports nothing again, and may crash or hang alone."""
    path = results / f"{family}.json"

    def in_child(folder: Path) -> None:
        with (results / f"{family}.log").open("w") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        try:
            outcome = check(family, folder)
        except Exception as error:
            traceback.print_exc()
            outcome = "failed", first_line(error)
        path.write_text(json.dumps(outcome))

    path.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        child = multiprocessing.get_context("fork").Process(target=in_child, args=(Path(folder),))
        child.start()
        child.join(timeout)
        child.kill()
        child.join()
    if not path.exists():
        path.write_text(json.dumps(["failed", f"it crashed, or took over {timeout:.0f} s"]))


def table(outcomes: dict[str, list[str]]) -> str:
    def listed(outcome: str) -> str:
        names = (
            f"`{family}`" + " †" * (remark == UNCACHED)
            for family, (own, remark) in outcomes.items()
            if own == outcome
        )
        return textwrap.fill(", ".join(names), 100, break_on_hyphens=False)

    counts = Counter(outcome for outcome, _ in outcomes.values())
    others = [
        f"| `{family}` | {outcome.capitalize()} | {remark.rstrip('.')} |"
        for family, (outcome, remark) in outcomes.items()
        if outcome not in (*RIGHT, "no stock model")
    ]
    return f"""<!-- Generated by scripts/families.py. -->
# Model families

`python scripts/families.py` builds a tiny model of each causal family, samples from it, trains it
for a step and exports it, in fp32 on a CPU: once with all its weights, and once with LoRA. A family
is right if its sampled log-probabilities and its exported steps are within {TOLERANCE} of
stock transformers'.

In transformers {transformers.__version__}, {len(outcomes) - counts["no stock model"]} families \
have a tiny stock model that runs.

| Outcome | Families |
|---|---|
| Right, on packed rows | {counts["packed"]} |
| Right, on the [general path](models.md#the-general-path) | {counts["general"]} |
| Refused | {counts["refused"]} |
| Ended in an error | {counts["failed"]} |
| Wrong | {counts["wrong"]} |

## On packed rows

{listed("packed")}

## On the general path

{listed("general")}

† Its stock cache is missing, or fails the comparison, so it samples {UNCACHED}.

## Not run

| Family | Outcome | Why |
|---|---|---|
{chr(10).join(others)}

## Not checked

The script could not make a tiny model of these that stock transformers runs.

{listed("no stock model")}
"""


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("families", nargs="*", metavar="FAMILY")
    parser.add_argument("--failures", action="store_true")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for one family")
    default = cache_folder() / "families" / transformers.__version__
    parser.add_argument("--results", type=Path, default=default, help="default: %(default)s")
    arguments = parser.parse_args()
    if unknown := set(arguments.families) - set(FAMILIES):
        parser.error(f"transformers has no causal family {min(unknown)!r}")
    results = arguments.results
    results.mkdir(parents=True, exist_ok=True)

    def stored() -> dict[str, list[str]]:
        paths = (results / f"{family}.json" for family in FAMILIES)
        return {path.stem: json.loads(path.read_text()) for path in paths if path.exists()}

    done = [k for k, (outcome, _) in stored().items() if outcome in RIGHT or not arguments.failures]
    torch.set_num_threads(1)  # a fork cannot use its parent's pool
    warm_up()
    for family in arguments.families or [family for family in FAMILIES if family not in done]:
        start = time.monotonic()
        check_apart(family, results, arguments.timeout)
        print(f"{family} ({time.monotonic() - start:.0f} s):", *stored()[family], flush=True)

    outcomes = stored()
    print(dict(Counter(outcome for outcome, _ in outcomes.values())), f"Logs are in {results}.")
    if len(outcomes) == len(FAMILIES):
        TABLE.write_text(table(outcomes))
    return 1 if any(outcome == "wrong" for outcome, _ in outcomes.values()) else 0


def warm_up() -> None:
    """Import in this process all that a run imports only when it needs it."""
    unseen = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(unseen), redirect_stderr(unseen):
        check("llama", Path(folder))
    gc.freeze()


if __name__ == "__main__":
    sys.exit(main())
