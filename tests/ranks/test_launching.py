"""What a job makes of the machine and the variables that it is started with."""

import signal
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from snugfit.errors import InputError
from snugfit.launch import processes, rank
from snugfit.reporting.observer import Observer
from snugfit.run_dir.oom import OomRetries, is_out_of_memory

from support.commands import Command
from support.jobs import child_environment, job_options
from support.runs import config_of

SLURM_EXAMPLE = Path(__file__).parents[2] / "examples/slurm.sh"


@pytest.mark.parametrize(
    ("variables", "chosen"),
    [
        ({"RANK": "0", "WORLD_SIZE": "1"}, "run_children"),
        ({"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"}, "run_rank"),
        ({"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1"}, "run_launched"),
        ({"RANK": "1", "WORLD_SIZE": "2"}, "run_launched"),
    ],
    ids=["a pod alone", "torchrun with one", "torchrun with two", "one pod of two"],
)
def test_only_a_launcher_overrides_the_ranks_option(tiny, tmp_path, monkeypatch, variables, chosen):
    ways = Mock()
    for name in ("run_children", "run_rank", "run_launched"):
        monkeypatch.setattr(processes, name, getattr(ways, name))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    processes.run_job(config_of("sft", job_options("sft", tiny(), tmp_path, ranks=2)), Observer)
    assert [call[0] for call in ways.mock_calls] == [chosen]


def test_one_pod_of_two_refuses_ranks_that_it_cannot_start(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    config = config_of("sft", job_options("sft", tiny(), tmp_path, ranks=8))
    with pytest.raises(InputError, match=r"one of 2 ranks.*torchrun --nproc-per-node 8"):
        processes.run_job(config, Observer)


def test_only_the_hosts_group_waits_for_hours(monkeypatch):
    made = Mock()
    monkeypatch.setattr(rank, "local_device", lambda index: torch.device("cuda"))
    monkeypatch.setattr(dist, "init_process_group", made.devices)
    monkeypatch.setattr(dist, "new_group", made.hosts)
    rank.join_ranks(0, 2, 0, torch.cuda.device_count(), dist.HashStore())
    assert made.devices.call_args.args == ("nccl",)
    assert made.devices.call_args.kwargs["timeout"] is None, "torch's own ten minutes"
    assert made.hosts.call_args.kwargs == {"backend": "gloo", "timeout": timedelta(hours=12)}


@pytest.mark.parametrize(
    ("last_error", "is_shortage"),
    [
        ("Failed to CUDA calloc 10485760 bytes", True),
        ("Failed to CUDA calloc async 608 bytes", True),
        ("Failed to CUDA malloc 2097152 bytes", True),
        ("Failed to CUDA host alloc 33554432 bytes", True),
        ("Failed to malloc 4096 bytes", True),
        ("Cuda failure 2 'out of memory'", True),
        ("CUDA_ERROR_OUT_OF_MEMORY", True),
        ("hipErrorOutOfMemory", True),
        ("CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("Cuda failure 700 'an illegal memory access was encountered'", False),
        ("out of resource: shared memory, Required: 131072", False),
    ],
)
def test_a_librarys_own_words_for_running_out_of_memory(last_error, is_shortage):
    error = dist.DistBackendError(f"NCCL error: unhandled cuda error\nLast error:\n{last_error}")
    wrapper = RuntimeError("a backend failed")
    wrapper.__cause__ = error
    assert is_out_of_memory(error) == is_out_of_memory(wrapper) == is_shortage


def test_an_empty_record_of_shortages_is_none(tmp_path):
    (tmp_path / "record").touch()
    assert OomRetries(tmp_path / "record").read() == (0, None)


TORCHRUN = f"""#!{sys.executable}
import os, pathlib, signal, sys, time
if rank := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(rank, 0)[1]))
signal.signal(signal.SIGUSR1, lambda *_: pathlib.Path("asked").touch())
pathlib.Path("started").touch()
while not pathlib.Path("saved").exists():
    time.sleep(0.01)
os._exit(7)
"""


@pytest.mark.parametrize("children_too", [False, True])
def test_slurms_warning_reaches_the_ranks_and_spares_their_launcher(tmp_path, children_too):
    (tmp_path / "torchrun").write_text(TORCHRUN)
    (tmp_path / "torchrun").chmod(0o755)
    script = f'cd "{tmp_path}" && PATH=.:$PATH exec bash "{SLURM_EXAMPLE}" --one-machine here'
    slurm = {"SLURM_NNODES": "1", "SLURM_NODEID": "0", "SLURM_GPUS_ON_NODE": "1"}
    with Command(["bash", "-c", script], tmp_path / "log", **slurm) as command:
        command.wait_for((tmp_path / "started").exists)
        for process in (*command.process.children(recursive=True) * children_too, command.process):
            process.send_signal(signal.SIGUSR1)
        command.wait_for((tmp_path / "asked").exists)
        (tmp_path / "saved").touch()
        assert command.finish(20) == 7


WAITING = """
import resource, torch
from snugfit.launch.rank import sharing_the_cores

values = torch.ones(1 << 17)
with sharing_the_cores():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    for _ in range(200):
        values.add_(1)
        sum(range(20_000))  # work for one thread, far shorter than the other would spin
    print(resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before)
assert values.eq(201).all()
"""


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="needs GNU OpenMP")
def test_waiting_threads_give_up_their_cores_though_torch_was_imported_first(monkeypatch):
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    environment = child_environment(OMP_NUM_THREADS="2")
    sleeps = subprocess.check_output([sys.executable, "-c", WAITING], env=environment)
    assert int(sleeps) > 100
