"""Settling a job's adapters: whether they fit their bases, and which tokens' rows are trained.

LoRA leaves the embedding and the head alone, so a base that never saw its template's control tokens
could not learn to end a turn. The policy's adapter therefore gets its own rows for those tokens.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch

from snugfit.chat.template import ANSWER, QUESTION
from snugfit.data.dataset import Examples
from snugfit.data.render import Renderer
from snugfit.distributed.ranks import Ranks
from snugfit.job.spec import JobSpec
from snugfit.models.backbone import Backbone
from snugfit.models.identity import check_base, identify
from snugfit.models.multimodal import TOWER
from snugfit.models.weights import Checkpoint, Weights

log = logging.getLogger(__name__)

# Rows that were never a target get the same gradients, and end up all but equal. In SmolLM2-135M
# <|im_end|> is 0.014 of its length from another row, and in its chat model 0.14.
_TWIN_DISTANCE = 0.03
_ROWS_AT_A_TIME = 4096


def check_adapters(spec: JobSpec, ranks: Ranks) -> None:
    """Check each stored adapter against its settings and its base."""
    given = spec.job.quantize
    for role in spec.job.roles:
        source, adapter = spec.sources[role.name], spec.adapters.get(role.name)
        if adapter is None or adapter.location is None or role.is_reference:
            continue
        vision = source.vision if TOWER in adapter.targets else None
        skeleton = Backbone(source.model.config, torch.float32, vision=vision)
        adapter.attach(skeleton, role.name, 0, torch.device("meta"))
        if source.random_seed is None:
            ranks.on_leader(lambda: check_base(source.model))  # noqa: B023
        trained_on = f"{source.model.name} was trained on its base in {role.stored_quantize}"
        if role.stored_quantize and given is None:
            log.info("%s, so that is how the base is loaded.", trained_on)
        elif role.stored_quantize not in (None, given):
            log.warning("%s. Leave out --quantize %s to get that model.", trained_on, given)


def settle_adapter(
    spec: JobSpec, renderer: Renderer, rows: Examples, ranks: Ranks, tokens: Sequence[int] | None
) -> JobSpec:
    """With the policy's adapter as a run trains it. `tokens` are its earlier starts', if any."""
    source = spec.sources["policy"]
    if "policy" not in spec.adapters or source.random_seed is not None:
        return spec
    record = ranks.on_leader(lambda: identify(source.model, adapter=False).record())
    spec = spec.with_adapter(replace(spec.adapters["policy"], base=record))
    if spec.job.policy.head != "tokens":
        return spec
    skeleton = _skeleton(spec, "policy")
    base = Checkpoint(source.model, skeleton, [f"{end}.weight" for end in skeleton.end_names])
    if tokens is None:
        tokens = ranks.on_leader(lambda: unlearnt_tokens(spec, renderer, rows, base))
    if tokens:
        names = renderer.tokenizer.convert_ids_to_tokens(list(tokens))
        log.info("The adapter also trains %s, which its base never learnt.", ", ".join(names))
    return with_tokens(spec, tokens, base)


def with_tokens(spec: JobSpec, tokens: Sequence[int], base: Weights | None = None) -> JobSpec:
    """Without `base` the rows are zeros, which does for a plan or a checkpoint's export."""
    if not tokens:
        return spec
    adapter = spec.adapters["policy"].with_tokens(tokens, _skeleton(spec, "policy"), base)
    return replace(spec.with_adapter(adapter), trained_tokens=tuple(tokens))


def unlearnt_tokens(
    spec: JobSpec, renderer: Renderer, rows: Examples, base: Weights | None = None
) -> list[int]:
    """The control tokens in the rows, unless the policy is a chat model for its template.

    A chat model's config stops at the token that ends a turn, and its head has learnt that token.
    """
    config, tokenizer = spec.config, renderer.tokenizer
    if "policy" not in spec.adapters or spec.job.policy.head != "tokens":
        return []
    ids = tokenizer.convert_tokens_to_ids(sorted(renderer.controls.tokens))
    controls = {token for token in ids if token < spec.job.policy.shape.vocabulary}
    controls -= {renderer.start_id, tokenizer.unk_token_id}
    exchange = renderer.template.attempt([QUESTION, ANSWER])
    written = controls.intersection(tokenizer.encode(exchange, add_special_tokens=False))
    if any(report.conversations for _, report in rows.reports):
        used = written | rows.holds(sorted(controls))
    else:  # plain strings may be conversations that are rendered already
        used = rows.holds(sorted(written))

    declared = set(spec.sources["policy"].model.stop_ids())
    ends_turns = renderer.stop_ids & written & used
    if base is not None and any(_has_twin(spec, base, token) for token in ends_turns & declared):
        return sorted(used)
    is_foreign = config.data.chat_template or config.model.tokenizer
    is_chat_model = ends_turns <= declared if ends_turns else not is_foreign
    return [] if is_chat_model else sorted(used - declared)


def _has_twin(spec: JobSpec, base: Weights, token: int) -> bool:
    """Whether the head can hardly tell the token from some other."""
    skeleton = _skeleton(spec, "policy")
    name = f"{skeleton.end_names[0 if skeleton.is_tied else 1]}.weight"
    shape = skeleton.language_head.weight.shape
    row = base.read(name, shape, (slice(token, token + 1),)).float()
    alike = 0
    for start in range(0, shape[0], _ROWS_AT_A_TIME):
        some = base.read(name, shape, (slice(start, min(shape[0], start + _ROWS_AT_A_TIME)),))
        alike += int(((some.float() - row).norm(dim=1) <= _TWIN_DISTANCE * row.norm()).sum())
    return alike > 1


def _skeleton(spec: JobSpec, role: str) -> Backbone:
    return Backbone(spec.sources[role].model.config, torch.float32)
