from dataclasses import replace

from rich.console import Console

from snugfit.planner.hardware import named_hardware
from snugfit.planner.search import search
from snugfit.planner.units import GIB
from snugfit.terminal.plan_view import rehearsal_view
from snugfit.training.dry_run import DryRun

from support.examples import example_job


def test_a_rehearsal_shows_planned_beside_measured_as_far_as_it_came():
    plan = replace(
        search(example_job("gemma-8k"), named_hardware("1xL4", 64 * GIB), {}),
        phases={
            "load": {"weights": 2 * GIB, "runtime": GIB},
            "update": {"activations": 9 * GIB},
            "save": {"weights": 2 * GIB},
        },
        host_parts={"processes": 5 * GIB},
    )
    measured = {"load": 2 * GIB, "update": 23 * GIB}
    console = Console(record=True, width=80)
    console.print(rehearsal_view(DryRun(plan, measured, host_bytes=4 * GIB, overflowed="update")))
    assert [" ".join(line.split()) for line in console.export_text().splitlines()] == [
        "phase planned measured",
        "load 3.0 GiB 2.0 GiB",
        "update 9.0 GiB overflowed",
        "host 5.0 GiB 4.0 GiB",
    ]
