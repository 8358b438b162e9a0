"""A command gives the same config however it was pasted, for every tool."""

import io
import random
import re
import shlex
import shutil
import subprocess
from contextlib import suppress

import pytest
import yaml

from snugfit.cli.main import main
from snugfit.errors import InputError
from snugfit.translate.command import translate
from snugfit.translate.launchers import find_commands

# Each has its launcher, its script and its flags on lines of their own.
COMMANDS = {
    "trl": ["trl sft", "--nproc_per_node 2", "--model_name_or_path a/b", "--learning_rate 3e-4"],
    "trl's script": [
        "accelerate launch --num_processes 2",
        "trl/scripts/grpo.py",
        "--model_name_or_path a/b",
        """--chat_template_kwargs '{"enable_thinking": false}'""",
        "--learning_rate 3e-4",
    ],
    "open-instruct": [
        "accelerate launch --num_processes 2",
        "open_instruct/ppo_vllm_thread.py",
        """--dataset_mixer '{"some/pairs": 1.0}'""",
        "--model_name_or_path a/b",
        "--learning_rate 3e-4",
    ],
    "DeepSpeed-Chat": [
        "deepspeed --num_gpus 2",
        "main.py",
        "--actor_model_name_or_path a/b",
        "--critic_model_name_or_path c",
        "--actor_learning_rate 3e-4",
    ],
    "reference": ["python -u train.py", "model.name_or_path=a/b", "datasets=[hh]", "lr=3e-4"],
}
BREAKS = [
    *(" \\\n    ", "\\\n    ", " \\\r\n\t", " \\  \n  ", " \\\\\n  ", " \\ ", " \\\n> "),
    *(" \\ # it's this\n  ", " \\\n  # --seed 9 \\\n  ", "\n  ", " ^\r\n", " `\n  ", "\xa0"),
]
FRAMES = [
    "$ %s",
    "% %s",
    "> %s",
    "!%s",
    "+ %s",
    "(rl) me@node-3:~/work$ %s",
    "[me@node work]$ %s",
    'root@5f2c:/work# %s\nTraceback (most recent call last):\n  File "/work/sft.py", line 3',
    "PS C:\\work> %s",
    "I've run sft.py and main.py --offload, and it doesn't fit:\n```bash\n%s\n```\nIt's 80 GB.",
    "The command is `%s`, and it fails.",
    "\ufeff#!/bin/bash\n#SBATCH --gpus=2  # Don't\nset -euo pipefail\n\n%s\necho done",
    "NCCL_DEBUG=INFO ACCELERATE_LOG_LEVEL='info' %s",
    "export PYTHONPATH=$PYTHONPATH:$(pwd); env A=1 time uv run %s",
    "uv run --with trl %s",
    "nohup %s > log.txt 2>&1 &",
    "%s 2>&1 | tee -a $OUT/log.txt",
    "%s \\\n  &> out/training.log",
    "%s \\\n> log.txt",
    "%s < /dev/null",
    "%s  # --seed 9",
    "%s \\",
    '%s "$@"',
    "(mkdir -p out && %s) || exit 1",
    "python prepare.py --model_name_or_path c\n%s",
    "CUDA_VISIBLE_DEVICES=7 trl vllm-serve --model c &\nsleep 9\n%s",
    "cat > notes.txt <<'END'\ntrl dpo --model_name_or_path c\nEND\n%s",
    "train() {\n  %s\n}\ntrain",
]


def options(*words):
    return yaml.safe_load(translate(words))


def notes(*words):
    return re.sub(r"\n# +", " ", translate(words)).partition("Check first:")[2].split("\n\n")[0]


@pytest.fixture(params=COMMANDS)
def lines(request):
    return COMMANDS[request.param]


@pytest.fixture
def clean(lines):
    expected = options(*shlex.split(" ".join(lines)))
    assert (expected["model"], expected["lr"]) == ("a/b", 3e-4)
    return expected


def test_line_breaks_and_their_damage_change_nothing(lines, clean):
    for gap in BREAKS:
        assert options(gap.join(lines)) == clean, gap


def test_what_stands_around_a_command_changes_nothing(lines, clean):
    for frame in FRAMES:
        for gap in (" ", " \\\n  "):
            text = frame.replace("%s", gap.join(lines))
            assert options(text) == clean, text
            assert notes(text) == "", text


def test_words_that_a_shell_has_split_may_still_hold_its_syntax(lines, clean):
    for gap in (" \\\n", " \\\n  ", " \\ "):
        for frame in ("$ A=1 %s 2>&1 | tee log", "%s >log &", "%s # --seed 9", "cd . && %s"):
            assert options(*shlex.split(frame % gap.join(lines))) == clean, (gap, frame)


def test_typographic_marks_and_a_logs_list_of_words_are_read(lines, clean):
    text = " ".join(lines)
    assert options(text.replace("--", "\u2014").replace(" a/b", " “a/b”")) == clean
    logged = f"[ERROR] [launch.py:434:sigkill_handler] {shlex.split(text)} exits with code = 1"
    assert options(logged) == clean


def test_variables_are_followed(lines, clean):
    text = " \\\n  ".join(lines).replace("a/b", "${ORG}/$Name").replace("3e-4", '"${LR:-3e-4}"')
    start = "export ORG=a LR=\nName='b'  # the model\n"
    assert options(start + text) == clean
    quoted = text.replace('"', '\\"')
    assert options(f'{start}CMD="{quoted}"\nsrun --wait=60 bash -c "$CMD" 2>&1 | tee log') == clean


def test_a_script_is_read_from_its_file_or_from_standard_input(
    lines, clean, tmp_path, monkeypatch, capsys
):
    text = "#!/bin/sh\r\n" + " \\\r\n".join(lines)
    (tmp_path / "run.sh").write_bytes(text.replace("a/b", "$1").encode())
    assert options("bash", str(tmp_path / "run.sh"), "a/b") == clean
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode("utf-16"))))
    assert main(["translate"]) == 0
    assert yaml.safe_load(capsys.readouterr().out) == clean


SCRIPTS = [
    """A='x  y'; B="$A z"; python s.py $A "$A" $B"$A" '$A' \\$A "\\$A \\"q\\" \\n" a\\ b ''""",
    """E=; N=4; python s.py $E "$E" ${E:-d} ${E-d} ${N:+--on} ${E:+--off} ${U:-$N} a#b""",
    """N=4 M=3; T=$((N * (M + 1) / 2 - $N % 3)); python s.py $T ${V:=7} $V""",
    """A=(--x 1  # one\n "a b"); A+=(c); S=p; S+=q; python s.py "${A[@]}" ${A[@]} ${A[1]} $S""",
    """C="python s.py --x 'a b'"; eval $C""",
    """C="python \\\n  s.py"; $C --x 1 2>/dev/null --y '{"a": "|"}' --z=";" lo\\\nng""",
    """O=$1\nif [ "$O" == "" ]; then\n O=./out\nfi\n[ -z "$Z" ] && Z=2\npython s.py $O $Z""",
    """O=given\nif [ -z "$O" ]; then O=other; fi\nfor S in 1; do python s.py $O-$S; done""",
    """A=1; A=2 true; sh -c "true"; python s.py $A""",
]


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_scripts_words_are_those_that_bash_gives(script):
    stub = 'python() { shift; printf "%s\\0" "$@"; }\n'
    shown = subprocess.run(["bash", "-c", stub + script], capture_output=True, text=True).stdout
    assert find_commands([script])[0].arguments == shown.split("\0")[:-1]


def test_what_the_text_leaves_open_is_named(monkeypatch):
    monkeypatch.setenv("SOME_DATA", "mine.jsonl")
    text = """MODEL=$1; GPUS=$(nvidia-smi -L | wc -l)
    if [ "$BIG" ]; then LR=1e-4; else LR=1e-3; fi
    for SEED in 3 4; do
      torchrun --nproc_per_node $GPUS run_sft.py --model_name_or_path $MODEL --seed $SEED \\
        --learning_rate $LR $MORE --dataset_name $SOME_DATA --output_dir out/`date +%F` \\
        --run_name $NAME --hub_token $TOKEN
    done
    trl dpo --model_name_or_path out"""
    got = options(text)
    assert (got["model"], got["lr"], got["seed"]) == ("$MODEL", 1e-4, 3)
    assert (got["data"], got["output"]) == (["mine.jsonl"], "out/`date +%F`")
    named = set(re.findall(r"\$\w+|`date|run_sft.py", notes(text)))
    assert named == {"$MODEL", "$LR", "$SEED", "$MORE", "$SOME_DATA", "`date", "run_sft.py"}
    assert "how many GPUs" in translate([text]) and "not trl dpo" in translate([text])


@pytest.mark.parametrize(
    "launcher",
    [
        "$LAUNCHER sft.py",
        "srun python sft.py",
        "torchrun --nnodes $SOME_NODES --nproc_per_node 8 sft.py",
        "CUDA_VISIBLE_DEVICES=$SOME_GPUS deepspeed sft.py",
        "python -u sft.py --local_rank=7",
    ],
)
def test_a_launch_whose_size_is_not_in_the_text_is_not_taken_for_one_gpu(launcher):
    assert "how many GPUs" in translate([f"{launcher} --model_name_or_path m"])


def test_cd_leads_to_the_step_and_to_the_recipe(tmp_path):
    (tmp_path / "recipe.yaml").write_text("model_name_or_path: m")
    assert options(f"cd {tmp_path} && python scripts/run_dpo.py recipe.yaml")["method"] == "dpo"
    text = "cd training/step2_reward_model_finetuning\ndeepspeed main.py --model_name_or_path m"
    assert options(text)["method"] == "reward"


def test_values_that_look_like_syntax_stay_text():
    flags = "--model_name_or_path 'a #1' --output_dir run#2 --eos_token '|end|' --seed=7"
    for words in ([f"trl grpo {flags}"], ["trl", "grpo", *shlex.split(flags)]):
        got = options(*words)
        assert (got["model"], got["output"]) == ("a #1", "run#2")
        assert (got["stop_token"], got["seed"]) == (["|end|"], 7)
    got = options("trl grpo --model_name_or_path <your model> --eos_token <|im_end|> --seed 7")
    assert (got["model"], got["stop_token"], got["seed"]) == ("<your model>", ["<|im_end|>"], 7)


@pytest.mark.parametrize("end", [" ; ", " |end| ", "\n  ...\n  ", "\n  more\n  "])
def test_flags_after_the_commands_end_are_named(end):
    assert "not read: --seed." in notes(f"trl sft --model_name_or_path m{end}--seed=7")


def test_damaged_text_gives_a_config_or_a_message():
    chance = random.Random(0)
    texts = [*SCRIPTS, *(frame.replace("%s", " ".join(COMMANDS["trl"])) for frame in FRAMES)]
    texts += [" \\\n".join(lines) for lines in COMMANDS.values()] * 5
    configs = 0
    for _ in range(500):
        text = chance.choice(texts)
        for place in chance.sample(range(len(text)), 2):
            text = text[:place] + chance.choice("$'\"`\\(){}[]<>|&;#=\n -") + text[place + 1 :]
        with suppress(InputError):
            configs += "model" in options(text)
    assert configs > 50


def test_nothing_in_a_script_is_run(tmp_path):
    ran = tmp_path / "ran"
    translate(
        [f'touch {ran}; A=`touch {ran}`; trl sft --model_name_or_path "$(touch {ran})" >{ran}']
    )
    assert not ran.exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("trl sft --model_name_or_path 'm --seed 1", "a quote is never closed"),
        ("trl sft --model_name_or_path m --seed ${SOME_SEED}", "Put SOME_SEED=... before"),
        ("bash absent.sh", "no file absent.sh"),
        ("python train.py --model_name_or_path m", "put `trl sft` or the like in its place"),
        ("python online_dpo.py --model_name_or_path m", "no translation for online_dpo.py"),
        ("A=x\n" + "A=$A$A\n" * 60, "over 200,000 characters"),
        ("A='eval $A'; eval $A", "deeper than 16 levels"),
    ],
    ids=lambda text: text[:20],
)
def test_what_cannot_be_read_is_refused_with_its_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        translate([text])
