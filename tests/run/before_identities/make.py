"""Makes the run folders that are missing here. Needs the source of d41229f on PYTHONPATH."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

HEAD = "{% for m in messages %}[{{ m.role }}]"
TAIL = "<eos>{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
SHARED = {"model": "base", "batch_size": 2, "optimizer": "sgd", "lr": 0.01, "save_every": 1}
ADAPTER = SHARED | {"lora_rank": 1, "steps": 3}
COMMANDS = {
    "long": ("sft", ADAPTER | {"data": "long.jsonl"}),
    "sampled": ("rloo", ADAPTER | {"data": "long.jsonl", "reward": "reward.py:odd"}),
    "answers": (
        "rloo",
        ADAPTER | {"data": "answers.jsonl", "reward": "answer", "max_response_tokens": 4},
    ),
    "western": ("sft", ADAPTER | {"data": "western.csv"}),
    "dated": (
        "sft",
        ADAPTER
        | {
            "data": "chats.jsonl",
            "chat_template": "{{ strftime_now('%d %b %Y') }}" + HEAD + "{{ m.content }}" + TAIL,
        },
    ),
    "chats": (
        "sft",
        ADAPTER | {"data": "chats.jsonl", "chat_template": HEAD + "{{ m.content }}" + TAIL},
    ),
    "reasoning": (
        "sft",
        ADAPTER
        | {
            "data": "reasoning.jsonl",
            "chat_template": HEAD + "{{ m.content.split('</think>')[-1] }}" + TAIL,
        },
    ),
    "weighted": (
        "sft",
        SHARED
        | {
            "lora_rank": 1,
            "data": "weighted.jsonl",
            "chat_template": HEAD + "{{ m.content }}" + TAIL.replace("<eos>", "<pad>"),
        },
    ),
    "experts": ("sft", ADAPTER | {"data": "long.jsonl", "model": "mixture", "quantize": "nf4"}),
    "stacks": ("sft", SHARED | {"data": "long.jsonl", "model": "transposed", "steps": 3}),
    "finished": ("sft", SHARED | {"data": "long.jsonl", "steps": 2}),
}
"""All but the last were stopped after step 2."""


def write_inputs():
    from support.subwords import byte_tokenizer, write_with
    from support.tiny import write_rows

    def chat(number, reply):
        question = {"role": "user", "content": f"Double {number}."}
        return {"prompt": [question], "completion": [{"role": "assistant", "content": reply}]}

    sizes = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 4, "num_hidden_layers": 1}
    if not Path("base").exists():
        write_with("base", byte_tokenizer(), max_position_embeddings=160, **sizes)
    if not Path("transposed").exists():
        experts = {"moe_num_experts": 3, "max_position_embeddings": 160}
        write_with("transposed", byte_tokenizer(), "aria_text", **sizes, **experts)
    if not Path("mixture").exists():
        experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
        sizes |= experts | {"output_router_logits": True, "router_aux_loss_coef": 1.0}
        write_with("mixture", byte_tokenizer(), "qwen3_moe", max_position_embeddings=160, **sizes)
    rows = [{"prompt": f"Row {n}" + "." * 20 * n, "completion": " Done."} for n in range(7)]
    write_rows(Path("long.jsonl"), rows)
    write_rows(Path("chats.jsonl"), [chat(n, f"It is {2 * n}.") for n in range(6)])
    replies = (f"<think>{'Add it to itself. ' * n}</think>Surely {2 * n}." for n in range(6))
    write_rows(Path("reasoning.jsonl"), [chat(n, reply) for n, reply in enumerate(replies)])
    weights = enumerate([1, 0.5, 0, 1, 1, 1, 1])
    write_rows(Path("weighted.jsonl"), [chat(n, "No.") | {"loss_weight": w} for n, w in weights])
    answers = ["2", "4", "x + 1", "8", "10", "12"]
    write_rows(Path("answers.jsonl"), [{"prompt": f"Say {a}.", "answer": a} for a in answers])
    table = "prompt,completion\n" + "".join(f"Café {n}, crème\n" for n in range(6))
    Path("western.csv").write_text(table, "cp1252")
    Path("reward.py").write_text(
        "def odd(completion_ids):\n    return [ids[0] % 2 for ids in completion_ids]\n"
    )


def main():
    from snugfit.run.trainer import Trainer

    import snugfit

    def step(trainer, number, stock=Trainer.step):
        if number == 3:
            raise snugfit.SnugfitError
        return stock(trainer, number)

    write_inputs()
    for name, (method, options) in COMMANDS.items():
        if Path(name).exists():
            continue
        os.environ["SNUGFIT_CACHE"] = "cache" if name == "reasoning" else "unwanted"
        with patch.object(Trainer, "step", step), suppress(snugfit.SnugfitError):
            snugfit.train(method, output=name, **options)
        shutil.rmtree(Path(name, "checkpoints/step-000001"))
        Path(name, "started-in.json").write_text(json.dumps({"directory": ".."}))
        for unwanted in (".lock", "report.html", "samples.jsonl"):
            Path(name, unwanted).unlink(missing_ok=True)
    shutil.rmtree("unwanted")


if __name__ == "__main__":
    main()
