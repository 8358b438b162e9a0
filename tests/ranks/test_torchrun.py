"""Two torchrun agents stand for two machines. Opt in with SNUGFIT_TEST_TORCHRUN=1.

torchrun's store listens on every interface, so all of it runs in a network namespace of its own,
which has only a loopback.
"""

import os
import signal
import sys
from pathlib import Path

import pytest

from support.commands import Command
from support.faulty import FAULTY
from support.jobs import as_flags, job_options, relative_error
from support.runs import exported, metrics, run_on, saved_steps
from support.tiny import random_rows, write_rows

pytestmark = pytest.mark.skipif(
    not os.environ.get("SNUGFIT_TEST_TORCHRUN"),
    reason="set SNUGFIT_TEST_TORCHRUN=1; needs Linux, unshare and ip",
)

SLURM_EXAMPLE = Path(__file__).parents[2] / "examples/slurm.sh"

# Stand-ins for Slurm's commands. This srun starts its task once for each of two machines.
_COMMANDS = {
    "scontrol": "echo 127.0.0.1; echo 127.0.0.1",
    "srun": 'SLURM_NODEID=1 "$@" & SLURM_NODEID=0 "$@"; first=$?; wait $! && exit $first',
    "torchrun": f'exec "{sys.executable}" -m torch.distributed.run "$@"',
}


def two_machines(method, options, each=1, **environment):
    folder = Path(options["output"]).parent
    (folder / "bin").mkdir(exist_ok=True)
    for name, text in _COMMANDS.items():
        (folder / "bin" / name).write_text(f"#!/bin/bash\n{text}\n")
        (folder / "bin" / name).chmod(0o755)
    isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    return Command(
        [*isolated, "bash", SLURM_EXAMPLE, method, *as_flags(options)],
        folder / "log",
        PATH=f"{folder / 'bin'}:{os.environ['PATH']}",
        GLOO_SOCKET_IFNAME="lo",
        SLURM_JOB_NODELIST="here",
        SLURM_NNODES="2",
        SLURM_GPUS_ON_NODE=str(each),
        **environment,
    )


def test_two_agents_train_rloo_together(tiny, tmp_path):
    """Two ranks on each machine form a team."""
    changes = {"steps": 3, "optimizer": "sgd", "lr": 0.1}
    alone = run_on(1, "rloo", job_options("rloo", tiny(), tmp_path / "alone", **changes))
    options = job_options("rloo", tiny(), tmp_path, pin=["shards=2", "generate=shards"], **changes)
    with two_machines("rloo", options, each=2) as command:
        assert command.finish() == 0, command.output
    assert command.output.count("The model is in") == 1
    for ours, theirs in zip(metrics(options["output"]), metrics(alone), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)
    assert relative_error(exported(tmp_path / "run/model"), exported(alone / "model")) < 1e-5


@pytest.fixture
def options(tiny, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", random_rows()["responses"])
    changes = {"steps": 6, "save_every": 2, "pin": ["shards=2"], "mark": str(tmp_path / "mark")}
    return job_options("sft", tiny(), tmp_path, data=data, **changes)


def processes_of(command, wanted):
    return [p for p in command.process.children(recursive=True) if wanted(p)]


def test_an_error_that_all_ranks_meet_is_shown_once(options):
    with two_machines(FAULTY, options | {"data": "missing.jsonl"}) as command:
        assert command.finish() != 0
    assert sum("missing.jsonl" in line for line in command.output.splitlines()) == 1


def test_the_death_of_a_rank_ends_one_that_is_busy_on_the_other_machine(options):
    with two_machines(FAULTY, options, FAULT="sleep") as command:
        command.wait_for(Path(options["mark"]).exists)
        (leader,) = processes_of(command, lambda p: p.environ().get("RANK") == "0")
        leader.kill()
        assert command.finish(60) != 0
    assert command.output.count("Rank 0 has gone") == 1


@pytest.mark.parametrize("whom", ["the tasks", "their children too"])
def test_slurms_warning_saves_and_stops_both_machines(options, whom):
    run = Path(options["output"])
    with two_machines(FAULTY, options | {"steps": 100_000, "save_every": 0}) as command:
        command.wait_for((run / "metrics.jsonl").exists)
        for task in command.process.children(recursive=whom != "the tasks"):
            task.send_signal(signal.SIGUSR1)
        assert command.finish(60) != 0
    last = metrics(run)[-1]["step"]
    assert saved_steps(run) == [last]
    assert command.output.count(f"Stopped after step {last}.") == 1


def test_after_running_out_of_memory_torchrun_restarts_the_ranks(options):
    with two_machines(FAULTY, options, FAULT="memory", PET_MAX_RESTARTS="1") as command:
        assert command.finish() == 0, command.output
    assert command.output.count("Out of memory (retry 1 of 4)") == 1
    assert "Resuming from the checkpoint of step 2" in command.output
    assert [line["step"] for line in metrics(options["output"])] == [1, 2, 3, 4, 5, 6]
