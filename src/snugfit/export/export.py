"""Writing a trained model so that stock transformers, or stock PEFT, loads it."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    GenerationConfig,
)

from snugfit.data.render import Renderer
from snugfit.errors import InputError
from snugfit.export.hub_tensors import HubTensors
from snugfit.export.shards import Read, write_json, write_safetensors, write_shards
from snugfit.export.tokenizer import copy_processor, write_tokenizer
from snugfit.job.spec import JobSpec
from snugfit.kernels.formats import weight_format
from snugfit.models.adapter_parts import part_settings
from snugfit.models.adapters import Adapter
from snugfit.models.backbone import DTYPES, Backbone
from snugfit.models.expert_adapters import joined, stored_names, target_settings
from snugfit.models.identity import BASE_RECORD
from snugfit.models.linear import Adaptable, LoRALinear
from snugfit.models.source import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    PEFT_PREFIX,
    UNDER_COPY,
    UNDER_ROWS,
)
from snugfit.models.weights import SCORE_HEAD, Checkpoint, has_weights
from snugfit.run_dir.folder import RunFolder
from snugfit.run_dir.model_card import CARD, model_card
from snugfit.run_dir.replacing import Ledger, replacing

log = logging.getLogger(__name__)


class Export:
    """Writes the policy, a tensor at a time. `merge` folds an adapter into its base."""

    def __init__(self, spec: JobSpec, precision: str, *, merge: bool = False) -> None:
        self._source = spec.sources["policy"]
        self._dtype = DTYPES[precision]
        self._scalar = spec.job.policy.head == "scalar"
        self._adapter = spec.adapters.get("policy")
        self._whole = merge or self._adapter is None
        config = self._source.model.config
        # A frozen tower is copied from the files, with all else that the skeleton lacks.
        vision = self._source.vision if spec.job.policy.trains_tower else None
        self._skeleton = Backbone(
            config, self._dtype, language_head=not self._scalar, vision=vision
        )
        if self._adapter is not None:
            self._adapter.attach(self._skeleton, "policy", 0, torch.device("meta"))
        is_read_rounded = self._source.model.stored and self._source.random_seed is None
        self._quantize = None if is_read_rounded else spec.job.quantisation(spec.job.policy)
        self._keeps_template = not (spec.config.data.chat_template or spec.config.model.tokenizer)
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
        tensors = {k: v.mT if k in skeleton.stored_transposed else v for k, v in tensors.items()}
        tensors |= {name: tensors[first] for name, first in self._repeated.items()}
        if self._scalar:
            tensors[SCORE_HEAD] = torch.empty(1, skeleton.head_width, dtype=self._dtype)
        return tensors

    def write(
        self,
        run: RunFolder,
        target: Path,
        trained: Read,
        renderer: Renderer,
        files: Mapping[str, str] | None = None,
    ) -> None:
        """`files` are more texts by name, which appear together with the model."""
        gains = {part.stored_name("weight"): part.gains for part in self._parts if part.ids}

        def read(name: str) -> Tensor:
            return trained(name).cpu() * gains[name] if name in gains else trained(name)

        with replacing(target, Ledger(run.path)) as folder:
            if self._adapter is None or self._whole:
                tensors = HubTensors(self._input(), self.templates(), self._whole_reader(read))
                write_shards(folder, tensors.templates, tensors.read)
                self._write_configs(folder, renderer)
            else:
                self._write_adapter(folder / ADAPTER_WEIGHTS, self._adapter, read)
                self._write_adapter_configs(folder, self._adapter)
            write_tokenizer(renderer.tokenizer, folder, for_scoring=self._scalar)
            copy_processor(self._source.model, folder, with_template=self._keeps_template)
            base = self._source.model.base.name
            card = model_card(base, run.public_options(), run.read_account(), self._whole)
            for name, text in {CARD: card, **(files or {})}.items():
                (folder / name).write_text(text, "utf-8")

    def _write_adapter(self, path: Path, adapter: Adapter, read: Read) -> None:
        # The embedding and head that it came with, by their names in PEFT's model as it is now.
        model = self._source.model
        files, ends = adapter.tensors(), {}
        wrappers = {m: UNDER_ROWS if p.ids else UNDER_COPY for p in self._parts for m in p.modules}
        for name, stored in model.saved_ends.items():
            if name in self._skeleton.base_tensors():
                module, _, key = name.rpartition(".")
                ends[f"{module}{wrappers.get(module, '')}.{key}"] = files.read(stored)
        templates, stacks = self.templates() | ends, stored_names(self._skeleton, "policy")
        names = {PEFT_PREFIX + model.nesting.outer(stacks.get(n, n)): n for n in templates}
        templates |= {name: joined(name, templates[name]) for name in stacks}

        def read_stored(stored: str) -> Tensor:
            name = names[stored]
            if name in stacks:
                return joined(name, read(name))
            return ends[name] if name in ends else read(self._repeated.get(name, name))

        write_safetensors(path, {stored: templates[names[stored]] for stored in names}, read_stored)

    def _input(self) -> Checkpoint:
        """What the run began with, for its names and for the tensors that were left aside."""
        model = self._source.model
        if self._source.random_seed is None:
            if self._adapter or model.multimodal or has_weights(model.base):
                return Checkpoint(model, self._skeleton)
            log.warning(
                "%s has lost its weights, so only those that trained are written.", model.name
            )
        return Checkpoint.blank(model, self._skeleton)

    def _whole_reader(self, read: Read) -> Read:
        skeleton, tensors = self._skeleton, self._skeleton.base_tensors()
        trained = {name for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter)}
        names = {tensor: name for name, tensor in tensors.items()}
        layers = {names[layer.weight]: (name, layer) for name, layer in skeleton.adaptable()}
        needs_base = self._adapter is not None or not trained.issuperset(tensors)
        base = self._source.open(skeleton, torch.device("cpu")) if needs_base else None
        shapes = {name: template.shape for name, template in self.templates().items()}

        def read_whole(name: str) -> Tensor:
            transposed = name in skeleton.stored_transposed
            if base is None or name == SCORE_HEAD or (self._adapter is None and name in trained):
                return read(name).mT if transposed else read(name)
            weight = base.read(self._repeated.get(name, name), shapes[name])
            if name not in layers:
                return self._replaced(weight, name, read)
            merged = self._merged(weight.mT if transposed else weight, *layers[name], read)
            return merged.mT if transposed else merged

        return read_whole

    def _replaced(self, weight: Tensor, name: str, read: Read) -> Tensor:
        module, _, key = name.rpartition(".")
        for part in self._parts:
            if module in part.modules and key in part.shapes:
                own, ids = read(part.stored_name(key)), part.ids
                return own if ids is None else weight.to(own).index_copy(0, torch.tensor(ids), own)
        return weight

    def _merged(self, weight: Tensor, name: str, layer: Adaptable, read: Read) -> Tensor:
        """Onto the base as training saw it: an adapter also makes up for quantisation's error."""
        is_quantised = isinstance(layer, LoRALinear) and layer.quantisable
        stored_as = weight_format(self._quantize if is_quantised else None).for_shape(weight.shape)
        scale = layer.lora_scales.get("policy")
        factors = [read(f"{name}.lora_{side}.weight").float() for side in "AB" if scale]
        merged = torch.empty(weight.shape, dtype=self._dtype)
        for expert in range(len(weight)) if weight.ndim > 2 else [...]:
            stored = stored_as.pack(weight[expert].to(self._dtype).contiguous(), layer.in_features)
            matrix = stored_as.unpack(stored, self._dtype)
            if scale:
                down, up = (factor[expert] for factor in factors)
                matrix = torch.addmm(matrix.float(), up, down, alpha=scale)
            merged[expert] = matrix
        return merged

    def _write_configs(self, folder: Path, renderer: Renderer) -> None:
        model = self._source.model
        config = model.whole_config
        text = config.get_text_config()
        config.dtype = text.dtype = self._dtype
        if self._repeated:
            config.tie_word_embeddings = text.tie_word_embeddings = False
        stock = model.multimodal.skeleton if model.multimodal else self._skeleton.stock
        config.architectures = [type(stock).__name__]
        if self._scalar:
            config.num_labels = 1
            if classifier := MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(config), None):
                config.architectures = [classifier.__name__]
            pad = renderer.tokenizer.pad_token_id
            if getattr(text, "pad_token_id", None) is None and pad not in renderer.stop_ids:
                text.pad_token_id = pad  # without one, the stock classifier takes no batches
        else:
            generation = model.base.read_json("generation_config.json")
            generation = generation or GenerationConfig.from_model_config(config).to_diff_dict()
            declared = dict.fromkeys([*model.stop_ids(), *sorted(renderer.stop_ids)])
            if set(declared) != set(model.stop_ids()):
                generation["eos_token_id"] = list(declared)
                generation.pop("_from_model_config", None)
            write_json(folder / "generation_config.json", generation)
        config.save_pretrained(folder)

    def _write_adapter_configs(self, folder: Path, adapter: Adapter) -> None:
        nesting, transposed = self._source.model.nesting, self._skeleton.stored_transposed
        settings = target_settings(self._skeleton, "policy", nesting.outer)
        settings["fan_in_fan_out"] = any(name.endswith(".weight") for name in transposed)
        if nesting.places:  # other towers have layers of the same names
            (_, decoder), _, *tower = nesting.places
            adapted = [decoder, *(outer for _, outer in tower if self._skeleton.tower)]
            settings["exclude_modules"] = rf"(?!({'|'.join(map(re.escape, adapted))})\b).*"
        parts = [replace(p, modules=tuple(map(nesting.outer, p.modules))) for p in self._parts]
        settings |= adapter.settings | part_settings(
            parts, nesting.outer(self._skeleton.end_names[0])
        )
        settings["task_type"] = "SEQ_CLS" if self._scalar else "CAUSAL_LM"
        settings["modules_to_save"] = settings["modules_to_save"] + ["score"] * self._scalar or None
        write_json(folder / ADAPTER_CONFIG, settings)
        quantize = None if self._source.model.stored else self._quantize
        write_json(folder / BASE_RECORD, {"quantize": quantize, "identity": adapter.base})


def check_target(target: Path, spec: JobSpec) -> None:
    model = spec.sources["policy"].model
    if str(target.resolve()) in (model.base.name, model.name):
        raise InputError(f"{target} is the model that the run started from. Choose another folder.")
    if target.exists() and not target.is_dir():
        raise InputError(f"{target} is a file, and a model needs a folder.")
