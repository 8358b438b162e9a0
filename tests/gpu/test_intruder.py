"""A run whose memory another process takes. It fills the card, so it is asked for by name."""

import json
import os
import subprocess
import sys

import pytest
import torch

from support.jobs import train
from support.rewards import low_words
from support.tiny import random_rows, write_rows

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not os.environ.get("SNUGFIT_TEST_WHOLE_GPU"), reason="takes a whole card"),
]

INTRUDER = """
import sys, torch
torch.zeros(1, device="cuda")
sys.stdin.readline()
held = torch.empty(torch.cuda.mem_get_info()[0] - (2 << 30), dtype=torch.uint8, device="cuda")
print("taken", flush=True)
sys.stdin.read()
"""


def test_a_run_survives_a_second_process_taking_its_memory(tiny, tmp_path, caplog):
    model = tiny(hidden_size=512, intermediate_size=2048, num_hidden_layers=16, gain=0.3)
    data = write_rows(tmp_path / "long.jsonl", random_rows(256, prompt=(250, 300))["prompts"])
    options = {"data": data, "max_prompt_tokens": 300, "batch_size": 64, "precision": "bf16"}
    calls = []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", INTRUDER], **pipes) as intruder:

        def reward(prompts, completion_ids):
            calls.append(prompts)
            if len(calls) == 3:
                torch.cuda.empty_cache()  # what the allocator holds, no one else can take
                print(file=intruder.stdin, flush=True)
                assert intruder.stdout.readline() == "taken\n"
            return low_words(completion_ids)

        result = train("grpo", model, tmp_path, **options, steps=4, reward=reward)

    assert "Out of memory" in caplog.text
    assert [line["step"] for line in result.metrics] == [1, 2, 3, 4]
    assert calls[3] == calls[2]
    final = json.loads((result.output / "plan.json").read_text())
    assert final["peak_bytes"] < 0.7 * result.metrics[0]["planned_bytes"]
