"""What a job compiles is found again by its next run."""

import pytest

from support.jobs import as_flags, job_options, run_command

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def test_a_second_run_builds_no_kernel(tiny, tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    caches = {name: str(tmp_path / name) for name in ("TRITON_HOME", "TORCHINDUCTOR_CACHE_DIR")}

    def kernels_after(run):
        options = job_options("sft", tiny(), tmp_path / run, precision="bf16", steps=1)
        done = run_command("train", "sft", *as_flags(options), **caches)
        assert done.returncode == 0, done.stderr
        return set(tmp_path.rglob("*.cubin"))

    first = kernels_after("first")
    assert first and kernels_after("second") == first
