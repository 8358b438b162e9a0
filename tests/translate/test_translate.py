import json
import re
import shlex

import pytest
import yaml

from snugfit.cli.main import main
from snugfit.config.load import build_config
from snugfit.config.methods import METHOD_OPTIONS
from snugfit.errors import InputError
from snugfit.translate.command import translate

OPEN_INSTRUCT = """
accelerate launch --num_processes 3 --config_file configs/zero3.yaml open_instruct/{script}.py
--exp_name trial --with_tracking --dataset_mixer '{{"some/pairs": 1.0, "more/pairs": 500}}'
--dataset_eval_mixer '{{"some/pairs": 0.5}}' --dataset_train_splits train_prefs train
--dataset_eval_splits test_prefs --sft_messages_key chosen --max_token_length 1024
--max_prompt_token_lenth 200 --chat_template tulu --learning_rate 8e-7 --beta 0.03
--per_device_train_batch_size 2 --gradient_accumulation_steps 4 --num_mini_batches 2
--per_device_eval_batch_size 1 --local_rollout_forward_batch_size 1 --vllm_device cuda:3
--num_epochs 3 --total_episodes 4800 --model_name_or_path {model} --model_revision v1
--reward_model_path {model} --reward_model_revision v2 --stop_token eos --non_stop_penalty
--penalty_reward_value -10.0 --response_length 100 --num_evals 5 --output_dir out
--checkpoint_output_dir saved --gradient_checkpointing
"""
DEEPSPEED_CHAT = """
deepspeed --master_port 12346 --num_gpus 8 main.py --data_path Dahoas/rm-static --data_split 2,4,4
--actor_model_name_or_path {model} --critic_model_name_or_path {model} --num_padding_at_beginning 1
--per_device_generation_batch_size 4 --generation_batches 2 --per_device_training_batch_size 2
--gradient_accumulation_steps 2 --ppo_epochs 2 --num_train_epochs 1 --max_prompt_seq_len 128
--max_answer_seq_len 64 --actor_learning_rate 1e-5 --critic_learning_rate 6e-6
--actor_weight_decay 0.1 --critic_weight_decay 0.2 --lr_scheduler_type cosine --num_warmup_steps 100
--actor_gradient_checkpointing --critic_gradient_checkpointing --disable_actor_dropout
--actor_zero_stage 3 --critic_zero_stage 3 --enable_hybrid_engine --offload
--offload_reference_model --deepspeed --seed 1234 --output_dir out
"""
TRL = "--model_name_or_path {model} --dataset_name some/set --max_length 256"
ONLINE = (
    "--model_name_or_path {model} --reward_model_name_or_path {model} --max_completion_length 9"
)
COMMANDS = {
    "open-instruct ppo": OPEN_INSTRUCT.replace("{script}", "ppo_vllm_thread"),
    "open-instruct online dpo": OPEN_INSTRUCT.replace("{script}", "online_dpo_vllm_thread"),
    "step 1": "deepspeed step1/main.py --model_name_or_path {model} --lora_dim 8 --zero_stage 3 "
    "--max_seq_len 512",
    "step 2": "deepspeed main.py --model_name_or_path {model} --num_padding_at_beginning 1 "
    "--max_seq_len 512",
    "step 3": DEEPSPEED_CHAT,
    "trl sft": f"trl sft {TRL} --use_peft --load_in_4bit --packing --eval_strategy steps",
    "trl dpo": f"trl dpo {TRL} --loss_type ipo --optim adamw_8bit --bf16 True",
    "trl reward": f"trl reward {TRL} --center_rewards_coefficient 0.01",
    "trl rloo": f"trl rloo {ONLINE} --reward_clip_range -5 5 --use_vllm",
    "trl grpo": f"torchrun --nproc_per_node=2 trl/scripts/grpo.py {ONLINE} --loss_type cispo",
    "reference": "python -u train.py model=gptj model.name_or_path={model} datasets=[hh,shp] "
    "loss=dpo loss.beta=0.1 exp_name=trial trainer=FSDPTrainer model.fsdp_policy_mp=bfloat16",
}


def translated(command, ranks=None):
    """The options, and each section of notes as one line."""
    text = translate(shlex.split(command.format(model="m")), ranks)
    sections = (re.sub(r"\n# +", " ", section) for section in text.split("\n\n# ")[1:])
    return yaml.safe_load(text), {section.split()[0]: section for section in sections}


def assert_has(options, **expected):
    assert {name: options.get(name) for name in expected} == expected


@pytest.mark.parametrize("name", COMMANDS)
def test_plan_accepts_the_config_and_it_names_every_flag(name, tiny, tmp_path, capsys, monkeypatch):
    from snugfit.models.source import Location

    folder = tiny(max_position_embeddings=2048)
    monkeypatch.setattr(Location, "of", lambda name, revision=None: Location(folder))  # as a hub
    words = shlex.split(COMMANDS[name].format(model="some/model"))
    assert main(["translate", "--", *words]) == 0
    text = capsys.readouterr().out
    flags = {word.partition("=")[0] for word in words if word.startswith("--") or "=" in word}
    assert flags - set(re.findall(r"[-\w.]*\w", text)) == set()
    assert "no counterpart" not in text and "not known" not in text

    (tmp_path / "run.yaml").write_text(text, "utf-8")
    arguments = ["--config", str(tmp_path / "run.yaml"), "--hardware", "1xH100-80GB", "--json"]
    assert main(["plan", yaml.safe_load(text)["method"], *arguments]) == 0
    assert json.loads(capsys.readouterr().out)["fits"]


def test_open_instruct_ppo():
    options, notes = translated(COMMANDS["open-instruct ppo"])
    assert_has(options, method="ppo", batch_size=48, mini_batches=2, update_epochs=3, steps=100)
    assert_has(
        options, lr=8e-7, lr_schedule="linear", adam_epsilon=1e-5, temperature=0.7, beta=0.03
    )
    assert_has(options, missing_stop_mode="replace", missing_stop_penalty=10, eval_every=20)
    assert_has(options, max_prompt_tokens=200, max_response_tokens=100, chat_template="tulu")
    assert_has(options, revision="v1", reward_model_revision="v2", columns=["messages=chosen"])
    assert options["data"] == ["some/pairs:split=train_prefs", "more/pairs:split=train:rows=500"]
    assert options["eval_data"] == ["some/pairs:split=test_prefs:fraction=0.5"]
    assert "--vllm_device" in notes["No"] and "--gradient_checkpointing" in notes["No"]
    assert "--max_token_length" in notes["NOT"] and "one step old" in notes["What"]


def test_open_instruct_online_dpo_counts_prompts_and_names_what_it_loses():
    command = COMMANDS["open-instruct online dpo"] + "--loss_type ipo --dataset_train_splits train"
    options, notes = translated(command)
    assert_has(options, method="online-dpo", batch_size=24, samples_per_prompt=2, steps=100)
    assert_has(options, loss_type="ipo_sum", data=["some/pairs:split=train"])
    assert "made 3 passes" in notes["What"] and "more/pairs had no entry" in notes["What"]


def test_a_folder_loses_the_revision_that_had_no_effect(tmp_path):
    options, notes = translated(COMMANDS["open-instruct ppo"] + f"--reward_model_path {tmp_path}")
    assert_has(options, revision="v1", reward_model_revision=None)
    assert "--reward_model_revision" in notes["No"]


def test_open_instruct_names_what_its_defaults_did():
    options, notes = translated(
        "python ppo_vllm_thread.py --model_name_or_path m --num_train_epochs 2 "
        """--dataset_mixer '{{"mine.jsonl": 1.0}}' --dataset_train_splits train"""
    )
    assert_has(options, data=["mine.jsonl"], chat_template=None)
    assert "replaced it with a plain one" in notes["What"] and "decayed less" in notes["What"]


def test_deepspeed_chat_adapters_keep_their_rates():
    options, notes = translated(
        DEEPSPEED_CHAT + "--actor_lora_dim 128 --critic_lora_dim 64 --actor_lora_module_name attn "
        "--critic_lora_learning_rate 3e-4 --lr_scheduler_type polynomial "
        "--data_path Dahoas/synthetic-instruct-gptj-pairwise"
    )
    assert_has(options, lora_rank=128, lr=5e-4, critic_lr=3e-4, lr_schedule="linear")
    assert "--actor_lora_module_name" in notes["What"] and "speaker names" in notes["What"]


def test_deepspeed_chat_step_3():
    options, notes = translated(DEEPSPEED_CHAT + "--enable_ema")
    assert_has(
        options, method="ppo", batch_size=64, mini_batches=2, update_epochs=2, warmup_steps=25
    )
    assert_has(options, lr=1e-5, critic_lr=6e-6, weight_decay=0.1, critic_weight_decay=0.2)
    assert_has(options, beta=0.1, score_clip=5, whiten_advantages=False, adam_beta2=0.95)
    assert_has(options, precision="fp16", stage_shares=[2, 4, 4], seed=1234)
    assert options["ema_decay"] == pytest.approx(0.992**2)
    assert "--offload_reference_model" in notes["No"] and "greedily" in notes["What"]


def test_deepspeed_chat_steps_1_and_2_name_their_other_losses():
    options, notes = translated(COMMANDS["step 1"], ranks=4)
    assert_has(options, method="sft", batch_size=64, lora_rank=8, lora_alpha=1, lr=5e-4)
    assert "trained on the prompts too" in notes["What"]
    options, notes = translated(COMMANDS["step 2"])
    assert_has(options, method="reward", batch_size=16, lr=5e-5, lr_schedule="cosine")
    assert "every position" in notes["What"] and "how many GPUs" in notes["What"]


def test_the_dpo_reference_code():
    base = "python train.py model=pythia28 loss.beta=0.5 gradient_accumulation_steps=2 "
    options, notes = translated(base + "loss=ipo batch_size=64 n_examples=640 model.archive=a.pt")
    assert_has(options, model="EleutherAI/pythia-2.8b", loss_type="ipo_sum", beta=0.5, steps=10)
    assert_has(options, optimizer="rmsprop", lr=5e-7, warmup_steps=150, max_grad_norm=10)
    assert_has(options, batch_size=64, overlong="keep_end", data=["Anthropic/hh-rlhf"])
    assert "model.archive" in notes["NOT"]
    options, notes = translated(base + "loss=sft datasets=[shp,se]")
    assert_has(options, method="sft", overlong="keep_start", beta=None, data=["stanfordnlp/SHP"])
    assert "save se as a file" in notes["NOT"] and "score ratio" in notes["What"]


@pytest.mark.parametrize("method", ["sft", "dpo", "reward", "rloo", "grpo"])
def test_trls_defaults_are_those_of_the_installed_trl(method, tmp_path):
    trl = pytest.importorskip("trl")
    name = "Reward" if method == "reward" else method.upper()
    theirs = getattr(trl, f"{name}Config")(output_dir=tmp_path, use_cpu=True, bf16=False)
    options, notes = translated(f"trl {method} --model_name_or_path m")
    samples = getattr(theirs, "num_generations", None)
    assert_has(options, lr=theirs.learning_rate, epochs=theirs.num_train_epochs, seed=theirs.seed)
    assert_has(options, lr_schedule=theirs.lr_scheduler_type, beta=getattr(theirs, "beta", None))
    assert_has(options, max_grad_norm=theirs.max_grad_norm, samples_per_prompt=samples)
    assert options["batch_size"] * (samples or 1) == theirs.per_device_train_batch_size
    assert_has(options, max_prompt_tokens=None, overlong=None)
    assert options.get("max_response_tokens") == getattr(theirs, "max_completion_length", None)
    assert samples or f" {theirs.max_length} tokens by default" in notes["What"]


def test_trl_rollouts_updates_and_rewards():
    options, notes = translated(
        "trl grpo --model_name_or_path m --num_processes 2 --per_device_train_batch_size 4 "
        "--gradient_accumulation_steps 2 --steps_per_generation 4 --num_iterations 3 "
        "--max_steps 600 --warmup_steps 0.1 --reward_model_name_or_path r --reward_weights 1 2 3 4 "
        "--reward_funcs my.rewards.f tag_count accuracy_reward --hub_token SECRET"
    )
    assert_has(options, batch_size=4, mini_batches=2, update_epochs=3, steps=100, warmup_steps=10)
    assert_has(options, reward=["my.rewards.f", "math"], reward_weights=[2, 4, 1])
    assert "tag_count" in notes["NOT"] and "SECRET" not in str(notes)


def test_trl_flags_that_choose_what_is_learnt():
    options, _ = translated(
        f"trl sft {TRL} --dataset_text_field text --evaluation_strategy epoch "
        "--lr_scheduler_type cosine_with_min_lr"
    )
    assert_has(options, columns=["text=text"], eval_every=None, lr_schedule="cosine")
    _, notes = translated(f"trl grpo {ONLINE} --vllm_structured_outputs_regex a+")
    assert "--vllm_structured_outputs_regex" in notes["NOT"]


def test_a_warm_up_ratio_and_trackers_are_carried():
    options, _ = translated(f"trl sft {TRL} --warmup_ratio 0.1 --report_to mlflow wandb")
    assert_has(options, warmup_fraction=0.1, warmup_steps=None, track=["wandb"])


def recipe(folder, method, text, more=""):
    (folder / "trl.yaml").write_text(f"model_name_or_path: m\n{text}")
    return translated(f"trl {method} --config {folder}/trl.yaml {more}")


def test_a_trl_config_may_hold_nulls(tmp_path):
    options, notes = recipe(tmp_path, "sft", "max_steps: null\nmax_length: null\nmin_p: null")
    assert_has(options, epochs=3, max_prompt_tokens=None, max_response_tokens=None, overlong=None)
    assert "NOT" not in notes


def test_a_trl_mixture_is_carried(tmp_path):
    stored = """dataset_name: ignored\neval_strategy: steps\neval_steps: 7\ntest_split_size: 0.1
datasets:
  - path: some/set
  - {path: more/sets, name: main, split: train_sft}
  - {path: json, data_files: [a.jsonl, b.jsonl]}
"""
    options, notes = recipe(tmp_path, "sft", stored)
    sources = ["some/set", "more/sets:config=main:split=train_sft", "a.jsonl", "b.jsonl"]
    assert_has(options, data=sources, eval_fraction=0.1, eval_every=7)
    assert "NOT" not in notes
    for entry in ("{path: a/b, fraction: 0.5}", "{path: a/b, data_files: c.csv}", "a/b"):
        assert "--datasets" in recipe(tmp_path, "sft", f"datasets: [{entry}]")[1]["NOT"]


@pytest.mark.parametrize("method", ["sft", "dpo", "reward", "rloo", "grpo"])
def test_a_recipes_template_and_its_variables_arrive_as_they_were(tmp_path, method):
    template = "{% for m in messages %}{{ m.role }}: é # {{ m['content'] }}\n\n {% endfor %}$A\t"
    variables = {"enable_thinking": False, "effort": "low", "year": "2024", "budget": 8}
    stored = {"chat_template": template, "chat_template_kwargs": variables}
    (tmp_path / "trl.yaml").write_text(yaml.safe_dump(stored))
    on_the_line = ["--chat_template", template, "--chat_template_kwargs", json.dumps(variables)]
    for words in (["--config", str(tmp_path / "trl.yaml")], on_the_line):
        command = ["trl", method, "--model_name_or_path", "m", *words]
        for given in (command, [shlex.join(command)]):
            (tmp_path / "run.yaml").write_text(text := translate(given))
            config = build_config(method, METHOD_OPTIONS[method], {"config": tmp_path / "run.yaml"})
            assert (config.data.chat_template, config.data.template_variables) == (
                template,
                variables,
            )
            assert "NOT carried" not in text and "Check first" not in text


def test_trls_rewards_are_kept_or_their_difference_is_said(tmp_path):
    stored = "dataset_prompt_column: riddle\nreward_funcs: [accuracy_reward, think_format_reward]"
    options, notes = recipe(tmp_path, "grpo", stored)
    assert_has(options, columns=["question=riddle", "answer=solution"])
    assert_has(options, reward=["math", "trl.rewards.think_format_reward"])
    assert re.search(r"laxer.*put trl\.rewards\.accuracy_reward", notes["What"])
    options, notes = recipe(tmp_path, "rloo", "reward_funcs: [reasoning_accuracy_reward]")
    assert options["reward"] == ["math"] and "no </think>" in notes["What"]


@pytest.mark.parametrize(
    ("command", "option", "missing"),
    [
        (f"trl sft {TRL} --lr_scheduler_type cosine_with_min_lr", "lr_schedule", "cosine_with"),
        (f"trl sft {TRL} --lr_scheduler_type inverse_sqrt", "lr_schedule", "inverse_sqrt"),
        (f"trl sft {TRL} --optim adafactor", "optimizer", "adafactor"),
        (f"trl sft {TRL} --use_peft --load_in_4bit --bnb_4bit_quant_type fp4", "quantize", "fp4"),
        (f"trl dpo {TRL} --loss_type apo_zero", "loss_type", "apo_zero"),
        (f"trl grpo {ONLINE} --loss_type bnpo", "loss_type", "bnpo"),
        (DEEPSPEED_CHAT + "--lr_scheduler_type polynomial", "lr_schedule", "polynomial"),
        (COMMANDS["open-instruct ppo"] + "--kl_estimator kl9", "kl_estimator", "kl9"),
        ("python train.py model=gptj optimizer=Adagrad", "optimizer", "Adagrad"),
    ],
    ids=lambda text: text[-12:],
)
def test_a_stand_in_is_called_one_and_not_a_default(command, option, missing):
    text = translate(shlex.split(command.format(model="m")))
    assert re.search(rf"^{option}: \w+  # stands in for {missing}", text, re.MULTILINE)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("dpo --loss_type sigmoid sft --loss_weights 0.8 0.4", {"sft_weight": 0.5}),
        ("dpo --rpo_alpha 1 --reference_free", {"sft_weight": 1, "reference_free": True}),
        ("dpo --max_length 900 --max_prompt_length 100", {"max_response_tokens": 800}),
        ("dpo --max_length 900 --max_completion_length 200", {"max_prompt_tokens": 700}),
        ("dpo --max_prompt_length 99", {"max_prompt_tokens": 99, "max_response_tokens": None}),
        ("sft --max_length 600", {"max_prompt_tokens": 300, "overlong": "keep_start"}),
        ("sft --use_peft --use_rslora --lora_r 64 --lora_alpha 4", {"lora_alpha": 32}),
        ("sft --warmup_steps 0 --warmup_ratio 0.03", {"warmup_fraction": 0.03}),
        ("sft --tokenizer_name_or_path t --nproc_per_node 2", {"tokenizer": "t", "batch_size": 16}),
        ("grpo --top_k -1 --eos_token '<|end|>'", {"top_k": 0, "stop_token": ["<|end|>"]}),
        ("""grpo --generation_kwargs '{{"top_p": 0.9}}' --min_p 0.0""", {"top_p": 0.9}),
        ("rloo --sync_ref_model False --max_prompt_length None", {"max_prompt_tokens": None}),
    ],
)
def test_what_has_a_counterpart_is_carried(command, expected):
    options, notes = translated(f"trl {command} --model_name_or_path m")
    assert_has(options, **expected)
    assert "NOT" not in notes


def test_trl_settings_without_a_counterpart_are_named():
    options, notes = translated(
        f"trl dpo {TRL} --label_smoothing 0.1 --sync_ref_model --save_steps 0.1 "
        "--lr_scheduler_type polynomial --optim adafactor"
    )
    assert_has(options, label_smoothing=None, loss_type="sigmoid", save_every=None)
    lost = {
        "--label_smoothing",
        "--sync_ref_model",
        "--save_steps",
        "--lr_scheduler_type",
        "--optim",
    }
    assert set(re.findall(r"--\w+", notes["NOT"])) == lost


@pytest.mark.parametrize(
    ("launcher", "ranks"),
    [
        ("python", 1),
        ("accelerate launch --multi_gpu --num-processes=4", 4),
        ("accelerate launch --config_file {folder}/launch.yaml", 6),
        ("python -m torch.distributed.run --nnodes 2 --nproc-per-node 8", 16),
        ("deepspeed --include localhost:0,2,3", 3),
        ("CUDA_VISIBLE_DEVICES=0,1 deepspeed", 2),
        ("cd trl && export CUDA_VISIBLE_DEVICES=0,1 && deepspeed", 2),
    ],
)
def test_the_launcher_gives_the_global_batch(tmp_path, launcher, ranks):
    (tmp_path / "launch.yaml").write_text("num_processes: 6")
    (tmp_path / "trl.yaml").write_text("per_device_train_batch_size: 5\nlearning_rate: 1e-3")
    flags = f"--model_name_or_path m --config {tmp_path}/trl.yaml --gradient_accumulation_steps 7"
    options, _ = translated(f"{launcher.format(folder=tmp_path)} sft.py {flags}")
    assert_has(options, batch_size=35 * ranks, lr=1e-3)


def test_a_hostfile_leaves_the_number_of_ranks_open():
    _, notes = translated(f"deepspeed --hostfile hosts --num_gpus 8 sft.py {TRL}")
    assert "how many GPUs" in notes["What"]


def test_control_characters_do_not_reach_the_terminal(capsys):
    words = ["--model_name_or_path", "a\x1b[2J\x9b", "--odd\x1b[2J", "--optim", "\x07\r"]
    assert main(["translate", "--", "trl", "sft", *words]) == 0
    text = capsys.readouterr().out
    assert text.replace("\n", "").isprintable()
    assert yaml.safe_load(text)["model"] == words[1]


def test_a_pasted_command_is_only_read(tmp_path):
    marker = tmp_path / "ran"
    pasted = f"trl sft \\\n --model_name_or_path '$(touch {marker})\nlr: 9' &> {marker}"
    options = yaml.safe_load(translate([pasted]))
    assert_has(options, model=f"$(touch {marker})\nlr: 9", lr=2e-5)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("ls -l", "names no script"),
        ("trl kto --model_name_or_path m", "no translation for trl kto"),
        ("trl sft", "has no --model_name_or_path"),
        ("trl sft --model_name_or_path m --learning_rate $LR", r"takes a number.*\$LR is not set"),
        ("trl sft --model_name_or_path m --gradient_accumulation_steps 0", "at least 1"),
        ("trl grpo --model_name_or_path m --num_generations 16", "--ranks N"),
        ("python train.py model=gptj loss=dpo", "no loss.beta"),
    ],
)
def test_a_command_that_cannot_be_translated_is_refused(command, cause):
    with pytest.raises(InputError, match=cause):
        translated(command)
