"""Episodes from the command line."""

import json

import pytest

from support.agents import QUESTION, call_of, write_speaker
from support.jobs import run_command
from support.tiny import write_rows

PLUGINS = '''
import time

def wait():
    """Never answers."""
    time.sleep(10**6)

def power():
    """Never lets go of the GIL."""
    return eval("9**9**9")

class Lamp:
    def reset(self):
        self.is_on = False

    def press(self):
        """Turn it on."""
        self.is_on = True

    async def get_reward(self):
        return float(self.is_on)
'''


@pytest.mark.slow
def test_files_give_the_tools_and_hung_ones_stop_neither_the_run_nor_its_exit(tmp_path):
    model = write_speaker(tmp_path / "model", "".join(map(call_of, ("wait", "power", "press"))))
    (plugins := tmp_path / "plugins.py").write_text(PLUGINS)
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": QUESTION, "environment": "lamp"}])
    done = run_command(
        *("train", "rloo", "--model", model, "--data", data, "--output", tmp_path / "run"),
        *("--tools", f"{plugins}:wait", f"{plugins}:power"),
        *("--environment", f"lamp={plugins}:Lamp"),
        *("--max-turns", 2, "--tool-timeout", 0.5, "--samples-per-prompt", 2, "--steps", 1),
    )
    assert done.returncode == 0, done.stderr
    line = json.loads((tmp_path / "run/metrics.jsonl").read_text())
    assert (line["reward/Lamp"], line["turns"], line["tool_failures"]) == (1, 2, 4)
    assert str(tmp_path) not in (tmp_path / "run/model/README.md").read_text()
