"""The example that goes through SFT, a reward model and PPO, on a tiny model."""

import json
import runpy
from pathlib import Path

from support.subwords import byte_tokenizer, write_with

EXAMPLE = Path(__file__).parents[2] / "examples" / "pipeline.py"


def test_it_runs_every_stage_and_holds_out_whole_questions(tmp_path, monkeypatch, capsys):
    model = write_with(tmp_path / "model", byte_tokenizer(), num_hidden_layers=1)
    steps = [f"--{stage}-steps=1" for stage in ("sft", "reward", "ppo")]
    flags = [f"--model={model}", f"--output={tmp_path}", "--completion-tokens=2", *steps]
    monkeypatch.setattr("sys.argv", ["pipeline.py", *flags])
    runpy.run_path(str(EXAMPLE), run_name="__main__")

    def rows(name):
        return [json.loads(line) for line in (tmp_path / name).read_text().splitlines()]

    seen, held_out = ({row["prompt"] for row in rows(f"{n}pairs.jsonl")} for n in ("", "held-out-"))
    assert (len(seen), len(held_out), len(seen | held_out)) == (24, 6, 30)
    before, after = rows("ppo/metrics.jsonl")
    assert before["grad_norm"] is None and after["grad_norm"] > 0
    assert f"{before['eval_reward']:.2f} -> {after['eval_reward']:.2f}" in capsys.readouterr().out
