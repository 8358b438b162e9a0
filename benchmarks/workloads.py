"""The benchmark workloads: a weightless model folder and a JSONL file for each.

`write` makes OUT_DIR/model (the config), OUT_DIR/tokenizer (word-level, covering the whole
vocabulary) and OUT_DIR/data.jsonl. One word is one token, so every trainer sees the same lengths.
Weights are random: they cost the same time and memory as trained ones, and almost never sample
the end-of-text token, so every completion runs to its limit unless the workload adds stop tokens.
A workload with images also gets a JPEG for each row, a chat template and an image processor.
"""

import json
import random
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

MODELS = Path(__file__).resolve().parent / "models"
SPECIAL = ["<pad>", "<eos>", "<unk>"]
STEPS = 8

_TOKEN_SIDE = 32
"""The pixels along each side of one of Qwen3-VL's image tokens."""
_IMAGE_WORDS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
    "video_token_id": "<|video_pad|>",
}
_IMAGE_TEMPLATE = (  # It adds no token of its own but the stop.
    "{% for m in messages %}{% if m.content is string %} {{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'text' %} {{ part.text }}"
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}"
    "{% if m.role == 'assistant' %}<eos>{% endif %}{% endfor %}"
)


@dataclass(frozen=True)
class Workload:
    method: str
    model: str
    lora_rank: int  # 0 trains every weight; otherwise LoRA on all linear layers of the blocks
    rows_per_step: int
    prompt: tuple[int, int]  # token counts, uniform between the two
    response: tuple[int, int]
    samples_per_prompt: int = 1
    beta: float = 0.0
    lossy: dict[str, str] = field(default_factory=dict)
    mean_completion: int | None = None
    """Makes one word in this many a stop token, so that lengths fall off exponentially."""
    only_phase: str | None = None
    """Time this phase of a step, and not all of it."""
    memory_gib: tuple[int, int] | None = None
    """All that it may use of the GPU, and of the host."""
    image_side: int = 0
    """The pixels along each side of the one image before each prompt."""

    @property
    def image_tokens(self) -> int:
        return (self.image_side // _TOKEN_SIDE) ** 2

    @property
    def before_prompt(self) -> int:
        """The image's tokens, with the two around them."""
        return self.image_tokens and self.image_tokens + 2

    @property
    def online(self) -> bool:
        return self.method in ("grpo", "rloo", "ppo")

    @property
    def limits(self) -> tuple[int, int]:
        """The longest prompt and response. A response from the data gets a stop token."""
        return self.before_prompt + self.prompt[1], self.response[1] + (not self.online)

    def steps(self, if_online: int) -> int:
        """One step and a whole epoch, where steps differ in their tokens."""
        return if_online if self.online else 1 + STEPS

    def options(self, model: str) -> dict[str, Any]:
        """What `snugfit plan` is told. Memory is left to the planner."""
        options = {
            "model": model,
            "batch_size": self.rows_per_step,
            "lora_rank": self.lora_rank,
            "max_prompt_tokens": self.limits[0],
            "max_response_tokens": self.limits[1],
            **self.lossy,
        }
        options |= {"samples_per_prompt": self.samples_per_prompt} if self.online else {}
        options |= {"beta": self.beta} if self.method != "sft" else {}
        options |= {"max_image_tokens": self.image_tokens} if self.image_side else {}
        # Step 9 meets a row again, and scores computed ahead would leave the timed steps.
        options |= {"pin": "reference=live"} if self.method == "dpo" else {}
        options |= {"memory_limit": f"{self.memory_gib[0]}GiB"} if self.memory_gib else {}
        return options | ({"reward_model": model} if self.method == "ppo" else {})


_NF4, _EIGHT_BIT = {"quantize": "nf4"}, {"optimizer": "adamw8bit"}
_FULL = Workload("sft", "llama-2-7b", 0, 32, (64, 512), (64, 1024))
_RLOO = Workload("rloo", "llama-3.1-8b", 16, 16, (256, 768), (256, 256), 4, beta=0.05)
_GRPO = Workload("grpo", "qwen2.5-1.5b", 0, 16, (128, 384), (512, 512), 8)
_SFT = Workload("sft", "llama-3.1-8b", 16, 32, (64, 512), (64, 1024))
_REASON = Workload("grpo", "qwen3-4b", 32, 8, (256, 256), (4096, 4096), 8, only_phase="generate")
WORKLOADS = {
    "sft-8b": _SFT,
    "sft-8b-fp8": replace(_SFT, lossy={"precision": "fp8"}),
    "sft-7b-full": _FULL,
    "sft-7b-full-8bit": replace(_FULL, lossy=_EIGHT_BIT),
    "sft-7b-full-24gib": replace(_FULL, lossy=_EIGHT_BIT, memory_gib=(24, 64)),
    "dpo-8b": Workload("dpo", "llama-3.1-8b", 16, 16, (256, 768), (64, 448), beta=0.1),
    "grpo-1.5b": _GRPO,
    "rloo-8b": _RLOO,
    "rloo-8b-nf4": replace(_RLOO, lossy=_NF4, memory_gib=(16, 64), only_phase="generate"),
    "sft-gemma-8k": Workload("sft", "gemma-2-2b", 16, 1, (192, 192), (7999, 7999)),
    "sft-qwen3.5": Workload("sft", "qwen3.5-9b", 16, 32, (64, 512), (64, 1024)),
    "sft-gpt-oss": Workload("sft", "gpt-oss-20b-bf16", 16, 32, (64, 512), (64, 1024)),
    "grpo-qwen3.5": replace(_GRPO, model="qwen3.5-9b", lora_rank=16, only_phase="generate"),
    "ppo-1.5b": Workload("ppo", "qwen2.5-1.5b", 0, 64, (128, 384), (256, 256), beta=0.05),
    "sft-moe": Workload("sft", "qwen3-30b-a3b", 16, 32, (64, 512), (64, 1024)),
    "grpo-moe": Workload("grpo", "qwen3-30b-a3b", 16, 8, (128, 384), (128, 128), 8),
    "sft-images": Workload("sft", "qwen3-vl-8b", 16, 16, (64, 256), (64, 512), image_side=1024),
    "reason-4b": _REASON,
    "reason-4b-fp8": replace(_REASON, lossy={"rollout_precision": "fp8"}),
    "long-prompts": replace(_REASON, prompt=(8192, 8192), response=(256, 256)),
    "decode-tail": Workload(
        "grpo",
        "qwen2.5-1.5b",
        0,
        32,
        (128, 384),
        (2048, 2048),
        8,
        mean_completion=256,
        only_phase="generate",
    ),
}
# The example configs that fit one H100, at their longest lengths. A step takes minutes.
EXAMPLES = {
    "70b-rloo": Workload("rloo", "llama-3.1-70b", 16, 64, (512, 512), (512, 512), 4, 0.05, _NF4),
    "7b-ppo": Workload("ppo", "llama-2-7b", 0, 192, (512, 512), (1024, 1024), 1, 0.05, _EIGHT_BIT),
}
AGENT = Workload("grpo", "qwen3-4b", 16, 8, (256, 256), (3072, 3072), 8)
"""agent.py adds the turns."""


def write(name: str, out: Path, tiny: bool = False) -> Workload:
    """Write the workload's model folder and data; `tiny` shrinks both for a CPU dry run."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    load = (WORKLOADS | EXAMPLES | {"agent": AGENT})[name]
    whole = json.loads((MODELS / load.model / "config.json").read_text())
    config = whole.get("text_config", whole)
    config.update(pad_token_id=0, eos_token_id=1, bos_token_id=None)
    if tiny:
        config.update(hidden_size=32, intermediate_size=64, num_hidden_layers=2, head_dim=8)
        config.update(num_attention_heads=4, num_key_value_heads=2, vocab_size=4096)
        if "layer_types" in config:
            config["layer_types"] = config["layer_types"][-2:]
        if "num_experts" in config:
            config.update(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
        lengths = {"prompt": (4, 12), "response": (16, 16)}
        load = replace(load, rows_per_step=2, mean_completion=load.mean_completion and 4, **lengths)
        if load.image_side:
            load = replace(load, image_side=2 * _TOKEN_SIDE)
            config["rope_scaling"]["mrope_section"] = [2, 1, 1]
            whole["vision_config"].update(
                depth=2, hidden_size=16, intermediate_size=16, num_heads=2
            )
            whole["vision_config"].update(out_hidden_size=32, deepstack_visual_indexes=[0])
    stops = config["vocab_size"] // load.mean_completion if load.mean_completion else 0
    if stops:
        config["eos_token_id"] = [1, *range(len(SPECIAL), len(SPECIAL) + stops)]
    (out / "model").mkdir(parents=True, exist_ok=True)
    words = SPECIAL + [f"w{i}" for i in range(len(SPECIAL), config["vocab_size"])]
    ordinary, for_images = words[len(SPECIAL) + stops :], {}
    if load.image_side:
        del ordinary[-len(_IMAGE_WORDS) :]
        words[-len(_IMAGE_WORDS) :] = _IMAGE_WORDS.values()
        whole |= {key: words.index(word) for key, word in _IMAGE_WORDS.items()}
        for_images = {"extra_special_tokens": [*_IMAGE_WORDS.values()]}
        for_images["chat_template"] = _IMAGE_TEMPLATE
        _write_image_processor(out / "model")
    # Without images, no other tower would reach the GPU.
    (out / "model" / "config.json").write_text(
        json.dumps(whole if for_images else config, indent=1)
    )

    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>", **for_images
    ).save_pretrained(out / "tokenizer")  # beside a Qwen config it would load as byte-level BPE

    rng = random.Random(0)

    def text(span: tuple[int, int]) -> str:
        return " ".join(rng.choices(ordinary, k=rng.randint(*span)))

    columns = {"sft": ["completion"], "dpo": ["chosen", "rejected"]}.get(load.method, [])
    with (out / "data.jsonl").open("w") as file:
        for number in range(load.rows_per_step * STEPS):
            row = {"prompt": text(load.prompt)} | {c: " " + text(load.response) for c in columns}
            if load.image_side:
                row["image"] = write_image(out, number, load.image_side)
            file.write(json.dumps(row) + "\n")
    return load


def write_image(folder: Path, number: int, side: int) -> str:
    """Blurred noise, which compresses about as a photograph does. Returns the file's name."""
    import PIL.Image

    coarse = (side // 8,) * 2
    noise = PIL.Image.frombytes("RGB", coarse, random.Random(number).randbytes(3 * coarse[0] ** 2))
    noise.resize((side, side)).save(folder / (name := f"{number}.jpg"), quality=85)
    return name


def _write_image_processor(folder: Path) -> None:
    size = {"shortest_edge": _TOKEN_SIDE**2, "longest_edge": 16_384 * _TOKEN_SIDE**2}
    settings = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 16, "size": size}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))


def reward(completions: list[str], **_: object) -> list[float]:
    """A cheap reward that differs within a group, so no update is skipped."""
    return [completion.count("7") / 100 for completion in completions]


def as_flags(options: dict[str, Any]) -> list[str]:
    return [word for k, v in options.items() for word in (f"--{k.replace('_', '-')}", str(v))]
