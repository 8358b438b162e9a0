"""Which modules an adapter replaces, from PEFT's settings and back to them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from snugfit.errors import InputError
from snugfit.models.backbone import Backbone
from snugfit.models.linear import LoRALinear
from snugfit.models.multimodal import Nesting
from snugfit.models.replacements import Part

MERGE_FIRST = "Merge it into its base with PEFT's merge_and_unload() first."


def rows_part(
    skeleton: Backbone, modules: tuple[str, ...], ids: Sequence[int], new_rows: Tensor | None = None
) -> Part:
    width = skeleton.stock.get_submodule(modules[0]).weight.shape[1]
    return Part(modules, {"weight": (len(ids), width)}, tuple(ids), new_rows)


def read_parts(
    settings: Mapping[str, Any],
    stored: Collection[str],
    skeleton: Backbone,
    adapter: str,
    nesting: Nesting,
) -> list[Part]:
    """The parts that an adapter's settings call for, given the modules that its file has."""
    embedding, head = ends = skeleton.end_names
    saved = settings.get("modules_to_save") or []
    # Earlier releases of PEFT match any ending, so that "norm" also saves "input_layernorm".
    named = {*_named(skeleton, nesting, saved), *(n for n in stored if n.endswith(tuple(saved)))}
    copied: list[tuple[str, ...]] = [(n,) for n, _ in skeleton.stock.named_modules() if n in named]
    names_an_end = any(name.rpartition(".")[2] in ("embed_tokens", "lm_head") for name in saved)
    if skeleton.is_tied and settings.get("ensure_weight_tying") and names_an_end:
        copied = [ends, *(modules for modules in copied if modules[0] not in ends)]
    parts = [_copy(skeleton, modules, adapter) for modules in copied]

    given = settings.get("trainable_token_indices") or {}
    given = given if isinstance(given, dict) else {embedding: given}
    rows = {name: ids for key, ids in given.items() for name in _named(skeleton, nesting, [key])}
    whole = {name for modules in copied for name in modules}
    for name, ids in rows.items():
        known = set(range(skeleton.stock.config.vocab_size))
        if name not in ends or name in whole or len(known.intersection(ids)) < len(ids):
            raise InputError(
                f"The adapter {adapter} has trainable_token_indices for {name} that are not "
                f"distinct rows among the {len(known)} of its base's own embedding or head."
            )
    is_alike = embedding in rows and rows.get(head, rows[embedding]) == rows[embedding]
    if skeleton.is_tied and is_alike and head not in whole:
        return [*parts, rows_part(skeleton, ends, rows[embedding])]
    return parts + [rows_part(skeleton, (name,), ids) for name, ids in rows.items()]


def part_settings(parts: Sequence[Part], embedding: str) -> dict[str, Any]:
    rows = {part.modules[0]: list(part.ids) for part in parts if part.ids is not None}
    return {
        "modules_to_save": [name for part in parts if part.ids is None for name in part.modules],
        "trainable_token_indices": rows[embedding] if list(rows) == [embedding] else rows or None,
    }


def _named(skeleton: Backbone, nesting: Nesting, endings: Sequence[str]) -> Iterator[str]:
    suffixes = tuple(f".{ending}" for ending in endings)
    for name, _ in skeleton.stock.named_modules():
        if any(f".{each}".endswith(suffixes) for each in (name, nesting.outer(name))):
            yield name


def _copy(skeleton: Backbone, modules: tuple[str, ...], adapter: str) -> Part:
    module = skeleton.stock.get_submodule(modules[0])
    if isinstance(module, LoRALinear) or any(True for _ in module.children()):
        raise InputError(
            f"The adapter {adapter} has {modules[0]} among its modules_to_save, which is "
            f"implemented only for embeddings, heads and norms. {MERGE_FIRST}"
        )
    return Part(modules, {name: tuple(p.shape) for name, p in module.named_parameters()})
