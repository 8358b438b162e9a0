"""`--pin LEVER=VALUE`: reading the user's overrides, and refusing those that cannot be obeyed."""

from collections.abc import Mapping, Sequence
from typing import Any, get_type_hints

from snugfit.errors import InputError
from snugfit.planner.hardware import Hardware
from snugfit.planner.job import Job
from snugfit.planner.plan import ROLLOUT_LEVERS, Choices
from snugfit.values import closest, convert

Pins = Mapping[str, Any]

_SMALLEST_TUNED_HEAD = 16


def read_pins(texts: Sequence[str]) -> Pins:
    types = get_type_hints(Choices)
    del types["precision"]
    pins: dict[str, Any] = {}
    for text in texts:
        lever, equals, value = (part.strip() for part in text.partition("="))
        lever = lever.replace("-", "_")
        if not equals:
            raise InputError(f"--pin takes LEVER=VALUE, not {text!r}.")
        if lever not in types:
            hint = closest(lever, types) or f" The levers are {', '.join(types)}."
            raise InputError(f"--pin: there is no lever {lever!r}.{hint}")
        if types[lever] == tuple[str, ...]:
            pins[lever] = tuple(name for name in value.split(",") if name not in ("", "none"))
        else:
            pins[lever] = convert(value, types[lever], f"--pin {lever}")
        least = 0 if lever == "recompute_blocks" else 1
        if types[lever] is int and pins[lever] < least:
            raise InputError(f"--pin {lever} must be at least {least}, not {value}.")
    return pins


def can_tune(job: Job, hardware: Hardware) -> bool:
    narrowest = min(role.shape.head_dim for role in job.roles)
    return hardware.is_gpu and hardware.card.bf16 and narrowest >= _SMALLEST_TUNED_HEAD


def check_pins(pins: Pins, job: Job, hardware: Hardware) -> None:
    """Refuse what no choice of the other levers could make valid."""
    trunks = job.trunks(pins.get("reference", "live"))
    names = {
        "host_optimizer": [role.name for role in job.roles if role.trained],
        "parked": [trunk.name for trunk in trunks[1:]],
        "streamed": [trunk.name for trunk in trunks if not trunk.trained],
    }
    if "policy" in pins.get("parked", ()):
        _refuse("parked", "the policy is never parked")
    for lever, allowed in names.items():
        for name in set(pins.get(lever, ())) - set(allowed):
            listed = ", ".join(allowed) or "none in this job"
            _refuse(lever, f"{name!r} is not among the models that it applies to ({listed})")
    for lever in ROLLOUT_LEVERS:
        if lever in pins and not job.online:
            _refuse(lever, "this method does not generate")
    if pins.get("attention") == "tuned" and not can_tune(job, hardware):
        _refuse("attention", "it needs a GPU from Ampere on, and heads at least 16 wide")
    if pins.get("reference") == "cached" and not job.reference_is_cacheable:
        _refuse("reference", "this job has no reference scores that can be computed ahead")
    if hardware.ranks % pins.get("shards", 1):
        _refuse("shards", f"it must divide the {hardware.ranks} ranks")
    if pins.get("mlp_chunks", 1) > 1 and not all(role.shape.separate_mlp for role in job.roles):
        _refuse("mlp_chunks", "this family's MLP is not a module of its own")


def _refuse(lever: str, reason: str) -> None:
    raise InputError(f"--pin {lever} cannot be obeyed: {reason}.")


def conflict(job: Job, hardware: Hardware, choices: Choices) -> str | None:
    """Why these choices do not go together, if they do not."""
    policy = job.policy.shape
    streams_policy = "policy" in choices.streamed
    streamed_roles = [
        role
        for trunk in job.trunks(choices.reference)
        if trunk.name in choices.streamed
        for role in trunk.roles
    ]
    if set(choices.parked) & set(choices.streamed):
        return "a model is either parked or streamed"
    if choices.shards > 1 and choices.streamed:
        return "only replicated models are streamed"
    if any(
        role.trained and choices.recompute_blocks < role.shape.layers for role in streamed_roles
    ):
        return "training over streamed weights needs every block recomputed"
    if choices.offload_activations and not choices.recompute_blocks:
        return "only the inputs of recomputed blocks go to the host"
    if choices.compile and not (choices.tuned and all(role.shape.static for role in job.roles)):
        return "compiling needs the tuned path, and models that never branch on data"
    if choices.graphs and (streams_policy or not choices.tuned or not policy.static):
        return "graphs need the tuned path, and a policy that is not streamed and never branches"
    has_experts = policy.block_weights > sum(outputs * inputs for outputs, inputs in policy.linears)
    if choices.generate == "shards" and choices.shards > 1 and has_experts:
        return "experts cannot generate from their shards"
    return None
