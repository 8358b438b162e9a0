"""Where a job's weights and state could rest, and what generation could read."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from snugfit.errors import InputError
from snugfit.planner.hardware import Hardware
from snugfit.planner.job import Job
from snugfit.planner.pins import Pins, can_tune, either, reference_mode
from snugfit.planner.plan import SHARE_LEVERS, Choices


def base_choices(job: Job, hardware: Hardware, pins: Pins) -> Choices:
    """What does not depend on memory."""
    attention = pins.get("attention", "tuned" if can_tune(job, hardware) else "portable")
    compiles = attention == "tuned" and job.can_compile
    if refusal := why_not_fp8(job, hardware):
        raise InputError(refusal)
    return Choices(
        precision=_precision(job, hardware),
        fp8=job.precision == "fp8",
        fp8_rollouts=job.rollout_precision == "fp8",
        attention=attention,
        compile=pins.get("compile", compiles),
        reference=reference_mode(job, pins),
        host_optimizer=pins.get("host_optimizer", ()),
    )


def why_not_fp8(job: Job, hardware: Hardware) -> str | None:
    """Why the job cannot have the FP8 that it asks for, if it cannot."""
    policy, rollouts = job.policy, job.rollout_precision == "fp8"
    if job.precision != "fp8" and not rollouts:
        return None
    if hardware.is_gpu and not hardware.card.fp8:
        option = "--rollout-precision" if rollouts else "--precision"
        return (
            f"The {hardware.card.name} has no FP8. {option} fp8 needs an Ada, Hopper or later GPU."
        )
    stored = not job.trains_base(policy) and job.quantisation(policy)
    if job.precision == "fp8" and stored:
        return (
            f"--precision fp8 rounds unquantised weights, and the policy's base is held in "
            f"{stored}. Leave out --precision fp8, or use an unquantised base without --quantize."
        )
    if rollouts and job.precision == "fp16":
        return "--rollout-precision fp8 needs a wider range than --precision fp16 has. Use bf16."
    if rollouts and policy.shape.general:
        return (
            "--rollout-precision fp8 is not implemented on the general path, whose cache is the "
            f"model's own. The policy takes it because {policy.shape.general}."
        )
    return None


def _precision(job: Job, hardware: Hardware) -> Any:
    if job.precision == "bf16" and hardware.is_gpu and not hardware.card.bf16:
        raise InputError(f"The {hardware.card.name} has no bf16. Use --precision fp16 or fp32.")
    if job.precision not in ("auto", "fp8"):
        return job.precision
    if hardware.card.bf16:
        return "bf16"
    overflows = any(role.shape.overflows_fp16 for role in job.roles)
    return "fp16" if hardware.is_gpu and not overflows else "fp32"


def placements(job: Job, hardware: Hardware, pins: Pins) -> Iterator[Choices]:
    """Those that use the host least come first. Whatever they put there, they put there whole."""
    base = base_choices(job, hardware, pins)
    for weights, state, ranks in product(
        _weights(job, hardware, pins, base),
        _state(job, hardware, pins),
        _ranks(job, hardware, pins),
    ):
        graphs = job.online and base.tuned and job.policy.shape.static
        graphs = graphs and not weights["generate_streamed_blocks"]
        yield replace(base, **weights, **state, **ranks, graphs=pins.get("graphs", graphs))


def _ranks(job: Job, hardware: Hardware, pins: Pins) -> Iterator[dict[str, Any]]:
    for shards, generate in product(
        either(pins, "shards", (1, hardware.per_machine, hardware.ranks)),
        either(pins, "generate", ("replica", "shards") if job.online else ("replica",)),
    ):
        # Generating from the shards means having shards, wherever there can be any.
        if generate == "replica" or shards > 1 or (hardware.ranks == 1 and "generate" in pins):
            yield {"shards": shards, "generate": generate}


def _state(job: Job, hardware: Hardware, pins: Pins) -> Iterator[dict[str, Any]]:
    """None of it on the host; all but the gradients, which would travel with every pack; or all."""
    offloads = hardware.is_gpu and "host_optimizer" not in pins
    levels = [(0.0, 0.0, 0.0), *[(0.0, 1.0, 1.0), (1.0, 1.0, 1.0)] * offloads]
    pinned = (tuple(map(pins.get, SHARE_LEVERS, level)) for level in levels)
    # With one update a rollout, state that leaves for generation may as well be streamed.
    parks = (False, offloads and job.online and job.updates > 1)
    for shares, park in product(dict.fromkeys(pinned), either(pins, "park_optimizer", parks)):
        yield dict(zip(SHARE_LEVERS, shares, strict=True), park_optimizer=park)


def _weights(job: Job, hardware: Hardware, pins: Pins, base: Choices) -> Iterator[dict[str, Any]]:
    trunks = job.trunks(base.reference)
    names = tuple(trunk.name for trunk in trunks)
    frozen = tuple(trunk.name for trunk in trunks if not trunk.trained)
    idle_frozen = tuple(name for name in frozen if name != "policy")
    parkings: Sequence[Any] = [(), idle_frozen, names[1:], names if names[1:] else ()]
    streamings: Sequence[Any] = [(), idle_frozen, frozen]
    if not hardware.is_gpu:
        parkings = streamings = [()]
    if pins.get("streamed_blocks") or pins.get("generate_streamed_blocks"):
        streamings = [frozen]

    for streamed, parked in product(
        either(pins, "streamed", streamings), either(pins, "parked", parkings)
    ):
        layers = max((t.shape.layers for t in trunks if t.name in streamed), default=0)
        counts: Sequence[int] = [0]
        if job.online and "policy" in streamed:
            counts = [0, job.policy.shape.layers]
            if streams_every_block(pins) and not pins.get("graphs") and pins.get("shards", 1) == 1:
                counts = counts[1:]
        for count in either(pins, "generate_streamed_blocks", counts):
            yield {
                "parked": parked,
                "streamed": streamed,
                "streamed_blocks": min(layers, pins.get("streamed_blocks", layers)),
                "generate_streamed_blocks": min(count, job.policy.shape.layers),
            }


def streams_every_block(pins: Pins) -> bool:
    """A pin that names models, and no count, streams them whole."""
    return "streamed" in pins and "streamed_blocks" not in pins
