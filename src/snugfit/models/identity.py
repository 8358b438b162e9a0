"""What a model is by its content, wherever its files lie and however they are divided."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from math import prod
from pathlib import Path
from typing import Any

import torch

from snugfit.errors import InputError
from snugfit.models.source import ADAPTER_CONFIG, ModelSource
from snugfit.models.weights import TensorFiles, adapter_path, weight_paths

BASE_RECORD = "base_identity.json"
"""Beside an adapter: what its base was, and how that was quantised. PEFT does not read it."""

_DIGITS = 32
_OF_ADAPTER = "adapter's "
# A model of up to this many weights is read whole. Of a larger one about this many are read, in
# pieces from every tensor, since training that changes a matrix changes all of it.
_MOST_READ = 2**29
_PIECE = 2**17

# Known not to change what a model computes here, where every dropout is off.
_IDLE = {
    *("_name_or_path", "architectures", "auto_map", "transformers_version", "dtype", "torch_dtype"),
    *("use_cache", "return_dict", "output_attentions", "output_hidden_states", "initializer_range"),
    *("id2label", "label2id", "problem_type", "task_specific_params", "transformers.js_config"),
    *("base_model_name_or_path", "revision", "peft_version", "auto_mapping", "inference_mode"),
    *("target_modules", "bos_token_id", "quantised_layers"),
}


@dataclass(frozen=True)
class Identity:
    weights: str
    """A digest of the tensors' names, shapes and values."""
    settings: dict[str, Any]
    """The values of the config that bear on results."""

    @property
    def digest(self) -> str:
        """A key for caches. Another version of transformers may give another."""
        return hashlib.sha256(json.dumps(self.record(), sort_keys=True).encode()).hexdigest()[:32]

    def record(self) -> dict[str, Any]:
        """Plain JSON with no path in it, for `change_since`."""
        return asdict(self)

    def of_base(self) -> "Identity":
        """Without any adapter."""
        settings = {k: v for k, v in self.settings.items() if not k.startswith(_OF_ADAPTER)}
        return Identity(self.weights[:_DIGITS], settings)

    def change_since(self, record: Mapping[str, Any]) -> str | None:
        """What differs from an earlier `record`, as a clause for a message."""
        if record["weights"] != self.weights:
            return "its weights have changed"
        # A setting that only one side knows came or went with a version of transformers or PEFT.
        for name, was in record["settings"].items():
            if (now := self.settings.get(name, was)) != was:
                return f"its {name} has changed from {json.dumps(was)} to {json.dumps(now)}"
        return None


def identify(model: ModelSource, *, weights: bool = True, adapter: bool = True) -> Identity:
    """Without `weights`, the base's files are left out; without `adapter`, so is any adapter."""
    files = weight_paths(model.base) if weights else []
    digest = _digest(files, model.config.vocab_size)
    settings = _bearing(json.loads(model.config.to_json_string(use_diff=False)))
    if adapter and model.adapter is not None:
        digest += _digest([adapter_path(model.adapter)], model.config.vocab_size)
        stored = _bearing(model.adapter.read_json(ADAPTER_CONFIG) or {})
        stored["quantize"] = recorded_quantisation(model)
        settings |= {_OF_ADAPTER + name: value for name, value in stored.items()}
    return Identity(digest, settings)


def recorded_quantisation(model: ModelSource) -> str | None:
    """How an adapter's base was quantised when it was trained."""
    return _base_record(model).get("quantize")


def check_base(model: ModelSource) -> None:
    """Refuse an adapter whose base is no longer the model that it was trained on."""
    then = _base_record(model).get("identity")
    if then and (change := identify(model, adapter=False).change_since(then)):
        raise InputError(
            f"{model.base.name} is not the base that the adapter {model.name} was trained on: "
            f"{change}. Point base_model_name_or_path and revision in its {ADAPTER_CONFIG} at "
            f"that one. To use it on this one all the same, delete its {BASE_RECORD}."
        )


def _base_record(model: ModelSource) -> dict[str, Any]:
    match record := model.adapter.read_json(BASE_RECORD) if model.adapter else None:
        case None:
            return {}
        case {
            "identity": None | {"weights": str(), "settings": dict()},
            "quantize": None | "int8" | "nf4" | "int8/linear" | "nf4/linear",
        }:
            return record
    raise InputError(f"The {BASE_RECORD} of {model.name} is damaged. Restore or delete it.")


def _bearing(settings: Mapping[str, Any]) -> dict[str, Any]:
    idle = _IDLE | {name for name in settings if name.endswith(("dropout", "pdrop"))}
    return {name: value for name, value in settings.items() if name not in idle}


def _digest(paths: Sequence[Path], vocabulary: int) -> str:
    stamps = tuple((path.stat().st_ino, path.stat().st_ctime_ns) for path in paths)
    return _read_digest(tuple(paths), vocabulary, stamps)


@cache
def _read_digest(paths: tuple[Path, ...], vocabulary: int, stamps: object) -> str:
    """`stamps` only keep this process from reading unchanged files again."""
    files, digest = TensorFiles(list(paths)), hashlib.sha256()
    stride = _PIECE * max(1, -(-sum(map(prod, files.shapes.values())) // _MOST_READ))
    for name, shape in sorted(files.shapes.items()):
        values = files.read(name).reshape(-1)  # mapped, so only what is touched is read
        digest.update(f"{name} {shape} {values.dtype}".encode())
        # An embedding is read whole: people change single tokens' rows.
        for start in range(0, len(values), _PIECE if vocabulary in shape else stride):
            digest.update(values[start : start + _PIECE].detach().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:_DIGITS]
