"""Cards' real sizes, and machines whose GPUs or tuned kernels cannot be used."""

import sysconfig
from types import SimpleNamespace

import pytest
import torch

import snugfit
from snugfit.errors import InputError
from snugfit.planner.hardware import CARDS, USABLE_GIB, named_hardware
from snugfit.planner.local import local_hardware
from snugfit.planner.toolchain import check_gpus, why_untunable
from snugfit.planner.units import GIB

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]


@pytest.mark.parametrize(
    ("names", "gib"),
    [
        ("T4 2xT4-16GB T4-15GB", 14.5),
        ("L4 1xL4-24GB l4-23gb A10 A10-24GB A10G 4xA10G-24GiB", 21.9),
        ("L40S L40S-48GB L40S-46GB L40 A40 8xA40-48GB", 44.3),
        ("A100-40GB", 39.3),
        ("H100 H100-80GB A100 H800", 79.1),
        ("H100-94GB", 93.0),
        ("GH200 GH200-96GB GH200-480GB", 94.5),
        ("H20", 95.0),
        ("H200 H20-141GB", 139.7),
        ("RTX5090", 31.3),
        ("RTXPRO6000 RTXPRO6000-96GB", 94.9),
        ("RTX8000-45GB", 44.5),
        ("1x48GB RTX4090-48GB", 47.5),
        ("1xH100-24GB 24GB", 23.7),
    ],
)
def test_a_named_card_has_the_memory_that_cuda_offers_on_it(names, gib):
    for name in names.split():
        assert named_hardware(name).capacity / GIB == pytest.approx(gib), name


def test_every_card_has_a_size_below_its_nominal_one():
    assert USABLE_GIB.keys() == CARDS.keys()
    assert all(gib < sold for sizes in USABLE_GIB.values() for sold, gib in sizes.items())


@pytest.fixture
def gpu(monkeypatch):
    def install(name="NVIDIA L4", capability=(8, 9), built=CUDA_13):
        card = SimpleNamespace(name=name, major=capability[0], minor=capability[1])
        answers = {
            "is_available": True,
            "device_count": 1,
            "get_device_properties": card,
            "get_arch_list": built,
            "mem_get_info": (20 * GIB, 22 * GIB),
            "memory_reserved": 0,
        }
        for function, answer in answers.items():
            monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer: answer)
        return local_hardware(torch.device("cuda"), 1, 1, 1)

    return install


@pytest.fixture
def broken_cuda(monkeypatch):
    def install(error, gpus):
        def init():
            raise RuntimeError(error)

        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "init", init)

    return install


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(
    ("reported", "card"),
    [
        ("NVIDIA A10G", "A10G"),
        ("NVIDIA A100 80GB PCIe", "A100"),
        ("NVIDIA GH200 480GB", "GH200"),
        ("NVIDIA H20-3e", "H20"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTXPRO6000"),
        ("NVIDIA RTX A4000", "GPU"),
    ],
)
def test_a_local_card_is_known_by_its_whole_name(gpu, reported, card):
    assert gpu(reported).card.name == card


def test_an_old_driver_is_named_and_not_planned_as_a_cpu(broken_cuda, tiny, tmp_path, monkeypatch):
    model = tiny()
    broken_cuda("The NVIDIA driver on your system is too old (found version 12020). Please go", 8)
    script(tmp_path / "nvidia-smi", "echo 535.104.05")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"NVIDIA driver 535\.104\.05: .* too old"):
        snugfit.plan("sft", model=model)
    assert snugfit.plan("sft", model=model, hardware="1xL4").fits
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not snugfit.plan("sft", model=model, ranks=1).hardware.is_gpu


def test_a_driver_that_cannot_even_count_its_gpus_is_named(broken_cuda):
    broken_cuda("Error 803: system has unsupported display driver / cuda driver combination", 0)
    with pytest.raises(InputError, match="Error 803"):
        check_gpus()


@pytest.mark.parametrize("error", ["Found no NVIDIA driver on your system.", "No CUDA GPUs are"])
def test_a_cuda_build_on_a_machine_without_gpus_plans_for_the_cpu(broken_cuda, error):
    broken_cuda(error, 0)
    assert not local_hardware(torch.device("cpu"), 1, 1, 1).is_gpu


@pytest.mark.parametrize(
    ("name", "capability", "built"),
    [
        ("Tesla V100-SXM2-32GB", (7, 0), CUDA_13),
        ("NVIDIA GeForce RTX 5090", (12, 0), CUDA_12),
        ("NVIDIA B300", (10, 3), ["sm_90", "sm_100a"]),
    ],
)
def test_a_card_that_the_build_has_no_kernels_for_is_named(gpu, name, capability, built):
    with pytest.raises(InputError, match=f"no kernels for the {name}"):
        gpu(name, capability, built)


def test_a_card_may_use_its_generations_kernels_or_older_ptx(gpu):
    assert gpu("NVIDIA L4", (8, 9), CUDA_12).is_gpu
    assert gpu("NVIDIA B200", (10, 0), [*CUDA_12, "compute_90"]).is_gpu


def test_what_the_tuned_path_lacks_is_found_before_planning(gpu, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("CC", script(tmp_path / "sound", "exit 0"))
    assert gpu().untunable is None

    monkeypatch.setenv("CC", script(tmp_path / "broken", "echo 'error: no stdlib.h' >&2; exit 1"))
    monkeypatch.setattr(sysconfig, "get_paths", lambda _: {"include": str(tmp_path)})
    assert "needs Python.h" in gpu().untunable
    (tmp_path / "Python.h").touch()
    assert "no stdlib.h" in why_untunable()

    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    assert "absent does not start" in why_untunable()
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "no gcc or clang" in why_untunable()

    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert "ROCm" in gpu("AMD Instinct MI300X", (9, 4), ["gfx942"]).untunable
