"""`--pin LEVER=VALUE`: reading the user's overrides, and refusing those that cannot be obeyed."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, get_type_hints

from snugfit.config.values import closest, convert
from snugfit.errors import InputError
from snugfit.planner.hardware import Hardware
from snugfit.planner.job import Job
from snugfit.planner.plan import ROLLOUT_LEVERS, SHARE_LEVERS, Choices

Pins = Mapping[str, Any]

_SMALLEST_TUNED_HEAD = 16


def read_pins(texts: Sequence[str]) -> Pins:
    types = get_type_hints(Choices)
    del types["precision"], types["fp8"], types["fp8_rollouts"], types["window_tokens"]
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
        if types[lever] is float and not 0 <= pins[lever] <= 1:
            raise InputError(f"--pin {lever} is a share from 0 to 1, not {value}.")
        least = 0 if lever.endswith("_blocks") else 1
        if types[lever] is int and pins[lever] < least:
            raise InputError(f"--pin {lever} must be at least {least}, not {value}.")
    return pins


def either(pins: Pins, lever: str, candidates: Iterable[Any]) -> Sequence[Any]:
    """The pinned value alone, or else the distinct candidates."""
    return [pins[lever]] if lever in pins else list(dict.fromkeys(candidates))


def can_tune(job: Job, hardware: Hardware) -> bool:
    narrowest = min((shape.head_dim for shape in job.packed), default=_SMALLEST_TUNED_HEAD)
    has_kernels = hardware.is_gpu and hardware.card.bf16 and hardware.untunable is None
    return has_kernels and narrowest >= _SMALLEST_TUNED_HEAD


def reference_mode(job: Job, pins: Pins) -> Any:
    """Scoring ahead delays the first step, so it is chosen only to save a model or a pass."""
    saves = job.trains_base(job.policy) or job.repeats_rows
    moved = (*pins.get("parked", ()), *pins.get("streamed", ()))
    placed = any(role.is_reference and role.name in moved for role in job.roles)
    caches = job.reference_is_cacheable and saves and not placed
    return pins.get("reference", "cached" if caches else "live")


def check_pins(pins: Pins, job: Job, hardware: Hardware) -> None:
    """Refuse what no choice of the other levers could make valid."""
    trunks = job.trunks(reference_mode(job, pins))
    names = {
        "host_optimizer": [role.name for role in job.roles if role.trained],
        "parked": [trunk.name for trunk in trunks],
        "streamed": [trunk.name for trunk in trunks if not trunk.trained],
    }
    for lever, allowed in names.items():
        for name in set(pins.get(lever, ())) - set(allowed):
            listed = ", ".join(allowed) or "none in this job"
            _refuse(lever, f"{name!r} is not among the models that it applies to ({listed})")
    if pins.get("parked") and len(trunks) == 1:
        _refuse("parked", "this job has no other model that could use the room")
    if pins.get("streamed_blocks") and not pins.get("streamed", names["streamed"]):
        _refuse("streamed_blocks", "no model is streamed")
    if pins.get("generate_streamed_blocks") and "policy" not in pins.get(
        "streamed", names["streamed"]
    ):
        _refuse("generate_streamed_blocks", "the policy is not streamed")
    if set(pins.get("host_optimizer", ())) == set(names["host_optimizer"]):
        for lever in (lever for lever in SHARE_LEVERS if pins.get(lever, 1) != 1):
            _refuse(lever, "host_optimizer puts all state on the host")
    for lever in ROLLOUT_LEVERS:
        if lever in pins and not job.online:
            _refuse(lever, "this method does not generate")
    if pins.get("attention") == "tuned" and not can_tune(job, hardware):
        needs = "it needs a GPU from Ampere on, and heads at least 16 wide"
        _refuse("attention", hardware.untunable or needs)
    if pins.get("reference") == "cached" and not job.reference_is_cacheable:
        _refuse("reference", "this job has no reference scores that can be computed ahead")
    if pins.get("generate") == "shards" and pins.get("shards") == 1 and hardware.ranks > 1:
        _refuse("generate", "with shards=1 there are no shards to generate from")
    if hardware.ranks % pins.get("shards", 1):
        _refuse("shards", f"it must divide the {hardware.ranks} ranks")
    if "pack_tokens" in pins and not job.packed:
        _refuse("pack_tokens", "the general path runs one sequence a pass")
    if job.policy.shape.general and ("cache_tokens" in pins or pins.get("keep_cache")):
        lever = "cache_tokens" if "cache_tokens" in pins else "keep_cache"
        _refuse(lever, "on the general path the cache is the model's own, which decode_rows bounds")
    if pins.get("mlp_chunks", 1) > 1 and not job.packed:
        _refuse("mlp_chunks", "the general path runs each block as it is")
    if pins.get("mlp_chunks", 1) > 1 and not job.can_chunk_mlps:
        _refuse("mlp_chunks", "this family's MLP is not a module of its own")


def _refuse(lever: str, reason: str) -> None:
    raise InputError(f"--pin {lever} cannot be obeyed: {reason}.")


def conflict(job: Job, hardware: Hardware, choices: Choices) -> str | None:
    """Why these choices do not go together, if they do not."""
    policy = job.policy.shape
    streams_policy = choices.streamed_counts("policy").generation > 0
    if streams_policy and choices.shards > 1 and choices.generate == "replica":
        return "a replica is gathered from shards that are all on the device"
    if streams_policy and choices.copies_for_rollouts(job.trunks(choices.reference)[0]):
        return "a copy in FP8 is made from weights that are all on the device"
    if choices.offload_activations and not choices.recompute_blocks:
        return "only the inputs of recomputed blocks go to the host"
    if choices.offload_activations and any(r.trained and r.shape.repeats_blocks for r in job.roles):
        return "a block that runs several times keeps its inputs on the device"
    if policy.general and (choices.graphs or (choices.generate == "shards" and choices.shards > 1)):
        return "the general path generates from a whole copy, and without graphs"
    if choices.compile and not job.packed:
        return "the general path runs each block as it is, uncompiled"
    if choices.compile and not (choices.tuned and job.can_compile):
        return "compiling needs the tuned path, and models that never branch on data"
    if choices.graphs and (streams_policy or not choices.tuned or not policy.static):
        return "graphs need the tuned path, and a resident policy that never branches"
    all_are_linear = all(matrix.target for matrix in policy.all_matrices)
    if choices.generate == "shards" and choices.shards > 1 and not all_are_linear:
        return "this family's experts cannot generate from their shards"
    return None
