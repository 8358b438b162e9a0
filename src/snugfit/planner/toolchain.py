"""Whether this machine's driver, build of PyTorch and C compiler can use its GPUs."""

import importlib.util
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import torch

from snugfit.errors import InputError

_NO_GPU = re.compile(r"no NVIDIA driver|No (CUDA|HIP) GPUs|stub library|not compiled with CUDA")
"""What PyTorch says on a machine that really has none."""
_TO_USE_THE_CPU = 'To run on the CPU instead, set CUDA_VISIBLE_DEVICES="".'


def check_gpus() -> None:
    """Stop if there are GPUs that PyTorch cannot use. It would fall back to the CPU, or crash."""
    if not torch.cuda.is_available():
        _check_driver()
    elif not torch.version.hip:
        for index in range(torch.cuda.device_count()):
            _check_kernels(index)


def _check_driver() -> None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        reason = re.split(r"\. Please |\n", str(error))[0].rstrip(".")
        # The count comes from the driver's management library, which answers when CUDA does not.
        if torch.cuda.device_count() or not _NO_GPU.search(reason):
            raise InputError(
                f"{_build()} cannot use this machine's GPUs with {_driver()}: {reason}. Update the "
                f"driver, or install a build of PyTorch that it supports. {_TO_USE_THE_CPU}"
            ) from None


def _check_kernels(index: int) -> None:
    card, built = torch.cuda.get_device_properties(index), torch.cuda.get_arch_list()
    if built and not any(_runs_on(target, card.major, card.minor) for target in built):
        raise InputError(
            f"{_build()} has no kernels for the {card.name}, which is sm_{card.major}{card.minor}. "
            f"It was built for {', '.join(built)}. Install a build of PyTorch for this card. "
            f"{_TO_USE_THE_CPU}"
        )


def _runs_on(target: str, major: int, minor: int) -> bool:
    """CUDA's rule: sm_80 runs on any later 8.x, compute_80 on anything later, sm_90a on 9.0."""
    kind, _, number = target.partition("_")
    built = divmod(int(number.rstrip("af")), 10)
    if number.endswith("a"):
        return built == (major, minor)
    crosses_generations = kind == "compute" and not number.endswith("f")
    return built <= (major, minor) and (crosses_generations or built[0] == major)


def _build() -> str:
    cuda = f", built for CUDA {torch.version.cuda}," if torch.version.cuda else ""
    return f"PyTorch {torch.__version__}{cuda}"


def _driver() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, check=True, timeout=10)
        return f"NVIDIA driver {answer.stdout.split()[0]}"
    except (OSError, subprocess.SubprocessError, IndexError):
        return "the driver that is installed"


def why_untunable() -> str | None:
    """Triton builds each kernel's launcher as a C extension, with the tools that this tries."""
    if torch.version.hip:
        return "its kernels do not compile on ROCm"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler:
        return "Triton needs a C compiler, and there is no gcc or clang on the PATH, nor any in CC"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's
    headers = sysconfig.get_paths(scheme)["include"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.c").write_text("#include <Python.h>\n")
        command = [compiler, f"{folder}/probe.c", "-shared", "-fPIC", f"-I{headers}"]
        try:
            built = subprocess.run([*command, "-o", f"{folder}/probe.so"], capture_output=True)
        except OSError as error:
            return f"Triton needs a C compiler, and {compiler} does not start ({error.strerror})"
    if built.returncode == 0:
        return None
    if not Path(headers, "Python.h").exists():
        return f"Triton needs Python.h, which is not in {headers} (Debian's python3-dev has it)"
    said = re.search(r".*error.*", built.stderr.decode(errors="replace"))
    return f"the C compiler {compiler} cannot build for Triton" + (f" ({said[0]})" if said else "")
