"""Writing a trained model so that stock transformers, or stock PEFT, loads it."""

import copy
import json
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from tokenizers.processors import TemplateProcessing
from torch import Tensor
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    GenerationConfig,
    PreTrainedTokenizerFast,
)

from snugfit.data.render import Renderer
from snugfit.errors import InputError
from snugfit.job.spec import JobSpec
from snugfit.kernels.formats import weight_format
from snugfit.models.adapter_parts import part_settings
from snugfit.models.adapters import Adapter
from snugfit.models.backbone import DTYPES, Backbone
from snugfit.models.identity import BASE_RECORD
from snugfit.models.linear import LoRALinear
from snugfit.models.source import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    PEFT_PREFIX,
    UNDER_COPY,
    UNDER_ROWS,
)
from snugfit.models.weights import SCORE_HEAD, TensorFiles
from snugfit.run_dir.files import flush
from snugfit.run_dir.folder import RunFolder
from snugfit.run_dir.model_card import CARD, model_card
from snugfit.run_dir.replacing import Ledger, replacing

Read = Callable[[str], Tensor]
"""Gives one of the policy's trained tensors, whole, by its name."""

SHARD_BYTES = 5 * 10**9
_TYPE_NAMES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_TYPE_NAMES |= {torch.int64: "I64", torch.bool: "BOOL"}


class Export:
    """Writes the policy, a tensor at a time. `merge` folds an adapter into its base."""

    def __init__(self, spec: JobSpec, precision: str, *, merge: bool = False) -> None:
        self._source = spec.sources["policy"]
        self._dtype = DTYPES[precision]
        self._scalar = spec.job.policy.head == "scalar"
        self._adapter = spec.adapters.get("policy")
        self._whole = merge or self._adapter is None
        config = self._source.model.config
        self._skeleton = Backbone(config, self._dtype, language_head=not self._scalar)
        if self._adapter is not None:
            self._adapter.attach(self._skeleton, "policy", 0, torch.device("meta"))
        self._quantize = spec.job.quantisation(spec.job.policy)
        self._parts = self._adapter.parts if self._adapter else ()
        ends = embedding, head = self._skeleton.end_names
        if self._whole:
            unties = any(part.modules in (ends[:1], ends[1:]) for part in self._parts)
        else:
            unties = any(part.modules == ends and part.ids is None for part in self._parts)
        is_repeated = unties and self._skeleton.is_tied and not self._scalar
        self._repeated = {f"{head}.weight": f"{embedding}.weight"} if is_repeated else {}
        """A tied head that has to be written too, with the name that it is read by."""

    def templates(self) -> dict[str, Tensor]:
        """What is written, in order. With an adapter and no merge, these are what is read too."""
        skeleton = self._skeleton
        tensors = skeleton.base_tensors() if self._whole else skeleton.adapter_parameters("policy")
        tensors = {k: v.T if k in skeleton.stored_transposed else v for k, v in tensors.items()}
        tensors |= {name: tensors[first] for name, first in self._repeated.items()}
        if self._scalar:
            tensors[SCORE_HEAD] = torch.empty(1, skeleton.head_width, dtype=self._dtype)
        return tensors

    def write(self, run: RunFolder, target: Path, trained: Read, renderer: Renderer) -> None:
        gains = {part.stored_name("weight"): part.gains for part in self._parts if part.ids}

        def read(name: str) -> Tensor:
            return trained(name).cpu() * gains[name] if name in gains else trained(name)

        with replacing(target, Ledger(run.path)) as folder:
            if self._adapter is None or self._whole:
                _write_shards(folder, self.templates(), self._whole_reader(read))
                self._write_configs(folder, renderer)
            else:
                self._write_adapter(folder / ADAPTER_WEIGHTS, self._adapter, read)
                self._write_adapter_configs(folder, self._adapter)
            _save_tokenizer(self._tokenizer(renderer), folder)
            base = self._source.model.base.name
            card = model_card(base, run.public_options(), run.read_account(), self._whole)
            (folder / CARD).write_text(card, "utf-8")

    def _write_adapter(self, path: Path, adapter: Adapter, read: Read) -> None:
        # The embedding and head that it came with, by their names in PEFT's model as it is now.
        files, ends = TensorFiles(adapter.files()), {}
        wrappers = {m: UNDER_ROWS if p.ids else UNDER_COPY for p in self._parts for m in p.modules}
        for name, stored in self._source.model.saved_ends.items():
            if name in self._skeleton.base_tensors():
                module, _, key = name.rpartition(".")
                ends[f"{module}{wrappers.get(module, '')}.{key}"] = files.read(stored)
        templates = {PEFT_PREFIX + name: t for name, t in (self.templates() | ends).items()}

        def read_prefixed(name: str) -> Tensor:
            name = name.removeprefix(PEFT_PREFIX)
            return ends[name] if name in ends else read(self._repeated.get(name, name))

        write_safetensors(path, templates, read_prefixed)

    def _whole_reader(self, read: Read) -> Read:
        skeleton, tensors = self._skeleton, self._skeleton.base_tensors()
        trained = {name for name, _ in skeleton.stock.named_parameters()}
        layers = {f"{name}.weight": (name, layer) for name, layer in skeleton.linears()}
        needs_base = self._adapter is not None or not trained.issuperset(tensors)
        base = self._source.open(skeleton, torch.device("cpu")) if needs_base else None
        shapes = {name: template.shape for name, template in self.templates().items()}

        def read_whole(name: str) -> Tensor:
            transposed = name in skeleton.stored_transposed
            if base is None or name == SCORE_HEAD or (self._adapter is None and name in trained):
                return read(name).T if transposed else read(name)
            weight = base.read(self._repeated.get(name, name), shapes[name])
            if name not in layers:
                return self._replaced(weight, name, read)
            merged = self._merged(weight.T if transposed else weight, *layers[name], read)
            return merged.T if transposed else merged

        return read_whole

    def _replaced(self, weight: Tensor, name: str, read: Read) -> Tensor:
        module, _, key = name.rpartition(".")
        for part in self._parts:
            if module in part.modules and key in part.shapes:
                own, ids = read(part.stored_name(key)), part.ids
                return own if ids is None else weight.to(own).index_copy(0, torch.tensor(ids), own)
        return weight

    def _merged(self, weight: Tensor, name: str, layer: LoRALinear, read: Read) -> Tensor:
        """Onto the base as training saw it: an adapter also makes up for quantisation's error."""
        stored_as = weight_format(self._quantize).for_shape(weight.shape)
        stored = stored_as.pack(weight.to(self._dtype).contiguous(), layer.in_features)
        weight = stored_as.unpack(stored, self._dtype)
        if "policy" not in layer.lora_scales:
            return weight
        down, up = (read(f"{name}.lora_{side}.weight").float() for side in "AB")
        return torch.addmm(weight.float(), up, down, alpha=layer.lora_scales["policy"])

    def _write_configs(self, folder: Path, renderer: Renderer) -> None:
        model = self._source.model
        config = copy.deepcopy(model.config)
        config.dtype = self._dtype
        if self._repeated:
            config.tie_word_embeddings = False
        config.architectures = [type(self._skeleton.stock).__name__]
        if self._scalar:
            config.num_labels = 1
            if classifier := MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(config), None):
                config.architectures = [classifier.__name__]
            pad = renderer.tokenizer.pad_token_id
            if getattr(config, "pad_token_id", None) is None and pad not in renderer.stop_ids:
                config.pad_token_id = pad  # without one, the stock classifier takes no batches
        else:
            generation = model.base.read_json("generation_config.json")
            generation = generation or GenerationConfig.from_model_config(config).to_diff_dict()
            declared = dict.fromkeys([*model.stop_ids(), *sorted(renderer.stop_ids)])
            if set(declared) != set(model.stop_ids()):
                generation["eos_token_id"] = list(declared)
                generation.pop("_from_model_config", None)
            _write_json(folder / "generation_config.json", generation)
        config.save_pretrained(folder)

    def _write_adapter_configs(self, folder: Path, adapter: Adapter) -> None:
        layers = {name.rpartition(".")[2] for name, _ in self._skeleton.linears()}
        settings: dict[str, Any] = {"target_modules": sorted(layers)}
        settings["fan_in_fan_out"] = bool(self._skeleton.stored_transposed)
        settings |= adapter.settings | part_settings(self._parts, self._skeleton.end_names[0])
        settings["task_type"] = "SEQ_CLS" if self._scalar else "CAUSAL_LM"
        settings["modules_to_save"] = settings["modules_to_save"] + ["score"] * self._scalar or None
        _write_json(folder / ADAPTER_CONFIG, settings)
        _write_json(folder / BASE_RECORD, {"quantize": self._quantize, "identity": adapter.base})

    def _tokenizer(self, renderer: Renderer) -> Any:
        """A reward model learnt on text that ends in the stop token, so its tokenizer adds that."""
        tokenizer = renderer.tokenizer
        eos, plain = tokenizer.eos_token_id, tokenizer.encode("a")
        if not self._scalar or eos is None or plain[-1:] == [eos]:
            return tokenizer
        # Not through add_eos_token, which drops a start token that is not the declared bos_token.
        start = plain[: len(plain) - len(tokenizer.encode("a", add_special_tokens=False))]
        *opening, stop = names = tokenizer.convert_ids_to_tokens([*start, eos])
        backend = copy.deepcopy(tokenizer.backend_tokenizer)
        backend.post_processor = TemplateProcessing(
            single=[*opening, "$A", stop],
            pair=[*opening, "$A", "$B", stop],
            special_tokens=list(zip(names, [*start, eos], strict=True)),
        )
        # As the generic class: some others, such as GPT-NeoX's, reset the post-processor on load.
        kept = ("chat_template", "model_max_length", "padding_side", "split_special_tokens")
        settings = {name: getattr(tokenizer, name) for name in kept}
        return PreTrainedTokenizerFast(
            tokenizer_object=backend, **tokenizer.special_tokens_map, **settings
        )


def _write_shards(folder: Path, templates: dict[str, Tensor], read: Read) -> None:
    split = split_state_dict_into_shards_factory(
        templates,
        get_storage_size=lambda template: template.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        write_safetensors(folder / file, {name: templates[name] for name in names}, read)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        _write_json(folder / "model.safetensors.index.json", index)


def _write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2))


def write_safetensors(path: Path, templates: Mapping[str, Tensor], read: Read) -> None:
    """One file, a tensor at a time. `save_file` would hold all of it, which no plan counts."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, template in templates.items():
        start, end = end, end + template.nbytes
        kind, shape = _TYPE_NAMES[template.dtype], list(template.shape)
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, template in templates.items():
            tensor = read(name).to("cpu", template.dtype, copy=True).contiguous()
            file.write(tensor.view(-1).view(torch.uint8).numpy().data)
    flush(path)


def _save_tokenizer(tokenizer: Any, folder: Path) -> None:
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:  # the library's Rust side reports a full disk as a bare one
        raise OSError(getattr(error, "strerror", error)) from error


def check_target(target: Path, spec: JobSpec) -> None:
    model = spec.sources["policy"].model
    if str(target.resolve()) in (model.base.name, model.name):
        raise InputError(f"{target} is the model that the run started from. Choose another folder.")
    if target.exists() and not target.is_dir():
        raise InputError(f"{target} is a file, and a model needs a folder.")
