"""The three stages of RLHF on a CPU: supervised fine-tuning, a reward model, and PPO.

    python examples/pipeline.py                       # built-in pairs: polite beats curt
    python examples/pipeline.py --pairs pairs.jsonl   # strings under prompt, chosen and rejected

Each stage's `model/` is the next one's input. All are LoRA adapters on one base, so PPO holds a
single copy of it for policy, reference, critic and reward model. Run it again and it carries on.
"""

import argparse
import json
import random
from pathlib import Path

import snugfit

Row = dict[str, str]

HELD_OUT_SHARE = 0.2
CRITIC_WARMUP_STEPS = 1
CAPITALS = (
    "France Paris, Japan Tokyo, Italy Rome, Spain Madrid, Egypt Cairo, Peru Lima, Kenya Nairobi, "
    "Norway Oslo, Greece Athens, Cuba Havana, China Beijing, Russia Moscow, Germany Berlin, "
    "Canada Ottawa, Poland Warsaw, Austria Vienna, Ireland Dublin, Portugal Lisbon, Iran Tehran, "
    "Sweden Stockholm, Finland Helsinki, Thailand Bangkok, Chile Santiago, Hungary Budapest, "
    "Belgium Brussels, Iraq Baghdad, Turkey Ankara, Ghana Accra, Nepal Kathmandu, Vietnam Hanoi"
)
POLITE = ("Gladly! It is {}.", "Good question! It is {}.")
CURT = ("Ugh. {}, obviously.", "Look it up. {}.")


def built_in_pairs() -> list[Row]:
    return [
        {
            "prompt": f"What is the capital of {country}?",
            "chosen": polite.format(capital),
            "rejected": curt.format(capital),
        }
        for country, capital in map(str.split, CAPITALS.split(","))
        for polite, curt in zip(POLITE, CURT, strict=True)
    ]


def split_by_question(pairs: list[Row]) -> tuple[list[Row], list[Row]]:
    """A question's pairs share answers, so holding out single pairs would flatter the model."""
    rng = random.Random(0)
    questions = sorted({pair["prompt"] for pair in pairs})
    held_out = set(rng.sample(questions, max(1, round(HELD_OUT_SHARE * len(questions)))))
    pairs = rng.sample(pairs, len(pairs))
    return (
        [pair for pair in pairs if pair["prompt"] not in held_out],
        [pair for pair in pairs if pair["prompt"] in held_out],
    )


def prompts_of(pairs: list[Row]) -> list[Row]:
    return [{"prompt": prompt} for prompt in dict.fromkeys(pair["prompt"] for pair in pairs)]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--pairs", type=Path, help="a JSONL file; default: built-in pairs")
    parser.add_argument("--output", type=Path, default=Path("runs/pipeline"))
    parser.add_argument("--sft-steps", type=int, default=10)
    parser.add_argument("--reward-steps", type=int, default=6)
    parser.add_argument("--ppo-steps", type=int, default=7)
    parser.add_argument("--held-out-pairs", type=int, default=100, help="at most")
    parser.add_argument("--held-out-prompts", type=int, default=16, help="at most")
    parser.add_argument("--completion-tokens", type=int, default=12, help="PPO's limit")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    output: Path = arguments.output
    output.mkdir(parents=True, exist_ok=True)

    def write(name: str, rows: list[Row]) -> Path:
        path = output / f"{name}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    if arguments.pairs:
        with arguments.pairs.open(encoding="utf-8") as lines:
            pairs = [json.loads(line) for line in lines if line.strip()]
        demonstrated = ("chosen",)
    else:
        pairs = built_in_pairs()
        demonstrated = ("chosen", "rejected", "rejected")  # mostly curt, so PPO has work to do
    training, held_out = split_by_question([p | {"prompt": p["prompt"] + "\n"} for p in pairs])
    answers = [{"prompt": p["prompt"], "completion": p[s]} for p in training for s in demonstrated]

    sft = snugfit.train(
        "sft",
        model=arguments.model,
        lora_rank=8,
        data=write("answers", answers),
        output=output / "sft",
        steps=arguments.sft_steps,
        lr=3e-3,
    )
    reward = snugfit.train(
        "reward",
        model=sft.model,
        data=write("pairs", training),
        eval_data=write("held-out-pairs", held_out[: arguments.held_out_pairs]),
        output=output / "reward",
        steps=arguments.reward_steps,
        lr=5e-4,
        center_rewards=0.01,
    )
    ppo_options = {
        "model": sft.model,
        "reward_model": reward.model,
        "data": write("prompts", prompts_of(training)),
        "eval_data": write("held-out-prompts", prompts_of(held_out)[: arguments.held_out_prompts]),
        "output": output / "ppo",
        "max_response_tokens": arguments.completion_tokens,
        "critic_warmup_steps": CRITIC_WARMUP_STEPS,
        "lr": 2e-4,
        # In a run this short the critic stays rough. Bootstrapping from its errors, or scaling
        # them up once all rewards are alike, can teach the policy not to stop.
        "gae_lambda": 1.0,
        "whiten_advantages": False,
    }
    # A run ends with an evaluation. One that ends with the warm-up measures the SFT policy.
    snugfit.train("ppo", steps=CRITIC_WARMUP_STEPS, **ppo_options)
    ppo = snugfit.train("ppo", steps=CRITIC_WARMUP_STEPS + arguments.ppo_steps, **ppo_options)

    before, after = ppo.metrics[CRITIC_WARMUP_STEPS - 1], ppo.metrics[-1]
    print(f"SFT loss: {sft.metrics[0]['loss']:.2f} -> {sft.metrics[-1]['loss']:.2f}")
    print(f"Reward model's accuracy on held-out pairs: {reward.metrics[-1]['eval_accuracy']:.2f}")
    print(f"Reward on held-out prompts: {before['eval_reward']:.2f} -> {after['eval_reward']:.2f}")
    print(f"The trained adapter is in {ppo.model}")


if __name__ == "__main__":
    main()
