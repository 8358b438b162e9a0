import json
import re
import subprocess
import sys
from contextlib import closing

import pytest
import torch
import yaml

import snugfit
from snugfit.cli.main import main
from snugfit.engine.trunk import Trunk
from snugfit.terminal.progress import TerminalObserver
from snugfit.text import printable

from support.jobs import as_flags, child_environment, job_options, run_command
from support.tiny import stock_model, tiny_config


def test_a_run_from_the_command_line_leaves_its_folder(tiny, tmp_path):
    options = job_options("rloo", tiny(), tmp_path, log_samples=3)
    done = run_command("train", "rloo", *as_flags(options))
    assert done.returncode == 0, done.stderr
    assert "Plan for" in done.stdout and "step 2/2" not in done.stdout
    assert re.search(r"step 2/2 .*reward [\d.]+ .* tokens/s .* left", done.stderr)

    run = tmp_path / "run"
    metrics, samples = (
        [json.loads(line) for line in (run / name).read_text().splitlines()]
        for name in ("metrics.jsonl", "samples.jsonl")
    )
    numbers = "loss grad_norm lr tokens step_seconds peak_bytes planned_bytes reward kl logprob_gap"
    assert [line["step"] for line in metrics] == [1, 2]
    assert all(isinstance(line[key], int | float) for line in metrics for key in numbers.split())
    assert [sample["step"] for sample in samples] == [1, 1, 1, 2, 2, 2]
    keys = "step prompt completion prompt_ids completion_ids logprobs trained finished reward"
    assert list(samples[0]) == keys.split()
    assert json.loads((run / "plan.json").read_text())["peak_bytes"] == metrics[0]["planned_bytes"]
    assert yaml.safe_load((run / "config.yaml").read_text())["format_version"] == 1
    assert not torch.equal(
        stock_model(run / "model").lm_head.weight, stock_model(tiny()).lm_head.weight
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora_rnak": 4}, "Did you mean lora_rank (--lora-rank)?"),
        ({"gae_lambda": 1}, "It belongs to ppo."),
        ({"lr": "fast"}, "--lr takes a number, not 'fast'."),
        ({"lr": "nan"}, "--lr takes a number"),
        ({"batch_size": 0}, "--batch-size must be at least 1, not 0."),
        ({"temperature": 0}, "--temperature must be above 0"),
        ({"samples_per_prompt": 1}, "--samples-per-prompt must be at least 2"),
        ({"loss_type": "bnpo"}, "one of dapo, grpo, dr_grpo"),
        ({"epochs": 1}, "--steps or --epochs, not both"),
        ({"model": "./nowhere"}, "./nowhere is not a model folder."),
        ({"model": None}, "--model is required."),
        ({"output": None}, "--output is required."),
        ({"data": "absent.jsonl"}, "absent.jsonl"),
        ({"data": "~nobody-at-all.csv"}, "~nobody-at-all.csv"),
        ({"reward": None}, "needs a --reward"),
        ({"reward": "absent.py:f"}, "there is no file absent.py"),
        ({"max_response_tokens": 500}, "more than the 512 positions"),
        (
            {"max_prompt_tokens": 900, "max_response_tokens": None},
            "--max-prompt-tokens 900, a",
        ),
        ({"learning_speed": 1}, "See --help"),
        ({"memory_limit": 24}, "a size with its unit"),
        ({"quantize": "nf4"}, "Add --lora-rank."),
        ({"pin": "pack_token=9"}, "Did you mean pack_tokens?"),
        ({"pin": "pack_tokens=0"}, "must be at least 1"),
        ({"pin": "cache_tokens=16"}, "to hold one completion"),
        ({"pin": "parked=critic"}, "'critic' is not among"),
        ({"pin": "host_moments=1.5"}, "is a share from 0 to 1"),
        ({"pin": "generate_streamed_blocks=1"}, "the policy is not streamed"),
        ({"pin": ["graphs=true", "attention=portable"]}, "graphs need the tuned path"),
        ({"config": "absent.yaml"}, "absent.yaml cannot be read"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_bad_input_gets_one_message_before_weights_load(
    changes, message, tiny, tmp_path, capsys, monkeypatch
):
    options = job_options("grpo", tiny(), tmp_path) | changes
    monkeypatch.setattr(Trunk, "__init__", lambda *_: pytest.fail("weights were loaded"))
    flags = as_flags({name: value for name, value in options.items() if value is not None})
    assert main(["train", "grpo", *flags]) == 2
    errors = capsys.readouterr().err
    assert errors.count("error: ") == 1
    assert message in errors


def test_a_refused_family_and_missing_weights_exit_with_2(tiny, tmp_path, capsys):
    type(tiny_config("t5"))().save_pretrained(tmp_path / "t5")
    tiny_config().save_pretrained(tmp_path / "bare")
    for name, message in (("t5", "cannot run"), ("bare", "--random-weights")):
        options = job_options("sft", tmp_path / name, tmp_path, tokenizer=tiny())
        assert main(["train", "sft", *as_flags(options)]) == 2
        assert message in capsys.readouterr().err


def test_a_job_that_does_not_fit_exits_with_3_and_names_phase_and_part(tiny, tmp_path, capsys):
    options = job_options("sft", tiny(), tmp_path, memory_limit="100MiB")
    assert main(["train", "sft", *as_flags(options)]) == 3
    assert re.search(
        r"the \w+ phase needs .* 100 MiB. Its largest part is runtime", capsys.readouterr().err
    )


@pytest.mark.slow
@pytest.mark.parametrize(("host_memory", "status"), [("64GiB", 0), ("1MiB", 3)])
def test_a_plans_quick_exit_keeps_its_output_its_status_and_the_users_exit_handlers(
    tiny, tmp_path, monkeypatch, host_memory, status
):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    (tmp_path / "mine.py").write_text(
        "import atexit\n"
        "from snugfit.methods.sft import Sft\n"
        "class Mine(Sft): pass\n"
        "atexit.register(print, 'goodbye')\n"
    )
    flags = ["--model", tiny(), "--hardware", "L4", "--host-memory", host_memory, "--json"]
    done = run_command("plan", f"{tmp_path}/mine.py:Mine", *flags)
    assert done.returncode == status, done.stderr
    assert done.stdout.endswith("goodbye\n")
    assert json.loads(done.stdout.removesuffix("goodbye\n"))["fits"] == (status == 0)


def test_flags_override_a_config_file(tiny, tmp_path, capsys):
    config = tmp_path / "run.yaml"
    config.write_text(f"model: {tiny()}\nlr: 1e-4\npin: [pack_tokens=77]\nmax_prompt_tokens: 9\n")
    command = ["plan", "sft", "--config", str(config), "--hardware", "2xA100-40GB", "--json"]
    assert main(command) == 0
    plan = json.loads(capsys.readouterr().out)
    sizes = {"peak_bytes", "capacity_bytes", "host_bytes", "disk_bytes"}
    assert set(plan) >= {"fits", "step_seconds", "phases", "choices", "suggestions", *sizes}
    assert plan["peak_bytes"] == max(sum(parts.values()) for parts in plan["phases"].values())
    assert plan["choices"]["pack_tokens"] == 77
    assert main([*command, "--pin", "pack_tokens=99"]) == 0
    assert json.loads(capsys.readouterr().out)["choices"]["pack_tokens"] == 99

    config.write_text(f"model: {tiny()}\nbatchsize: 2\n")
    with pytest.raises(snugfit.InputError, match="Did you mean batch_size"):
        snugfit.plan("sft", config=config)


@pytest.mark.parametrize(
    ("command", "meant"),
    [
        ("trian", "train"),
        ("plan gpro", "grpo"),
        ("plan sft --hardwar 1xH100", "--hardware"),
        ("plan sft --memory-limt 9GB", "memory_limit (--memory-limit)"),
        ("demo --sed 1", "--seed"),
        ("export a --to b --merg", "--merge"),
    ],
)
def test_a_mistyped_word_suggests_the_right_one(command, meant, capsys):
    assert main(command.split()) == 2
    assert f"Did you mean {meant}?" in capsys.readouterr().err


def test_a_run_folder_given_as_the_model_points_to_its_result(tmp_path, capsys):
    (tmp_path / "model").mkdir()
    assert main(["plan", "sft", "--model", str(tmp_path)]) == 2
    assert f"Did you mean {tmp_path / 'model'}?" in capsys.readouterr().err


def test_a_plan_that_only_the_host_cannot_hold_says_so_in_its_heading(tiny, capsys):
    flags = ["--model", str(tiny()), "--hardware", "1xL4", "--host-memory", "2GiB"]
    assert main(["plan", "sft", *flags]) == 3
    assert "of 2.0 GiB of host memory" in capsys.readouterr().out


@pytest.mark.parametrize(("host_memory", "fits"), [("64GiB", True), ("2GiB", False)])
def test_only_a_plan_that_fits_shows_seconds(tiny, capsys, host_memory, fits):
    main(["plan", "sft", "--model", str(tiny()), "--hardware", "L4", "--host-memory", host_memory])
    shown = capsys.readouterr().out
    assert ("seconds" in shown, "a step" in shown) == (fits, fits)
    assert ("Leanest choices" in shown) != fits


def test_help_shows_only_that_methods_options_and_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "snugfit", "train", "dpo", "--help"]
    done = subprocess.run(
        command, capture_output=True, text=True, env=child_environment(), check=True
    )
    assert "--label-smoothing" in done.stdout and "--temperature" not in done.stdout
    assert "torch" not in done.stderr


def test_progress_is_plain_lines_without_a_terminal_even_when_colour_is_forced(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with closing(TerminalObserver()) as observer:
        observer.started(0, 2)
        observer.time_left(2)
        observer.stepped({"step": 1, "loss": 0.5, "tokens": 10, "step_seconds": 2.0})
    assert capsys.readouterr().err == "step 1/2  loss 0.5  5 tokens/s  0:00:02 left\n"


def test_text_from_a_model_cannot_drive_the_terminal():
    assert printable("a\x1b[2Jb\n") == "a\\x1b[2Jb\n"
