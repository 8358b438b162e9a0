"""Settling what a job's images mean for its models: who sees them, on which path, at what size."""

from collections.abc import Sequence
from dataclasses import replace

from snugfit.data.dataset import Examples
from snugfit.errors import InputError
from snugfit.job.spec import JobSpec, measure_model
from snugfit.planner.job import ImageTokens

_MARKS = 2
"""The tokens that open and close an image."""


def with_images_of(spec: JobSpec, all_rows: Sequence[Examples]) -> JobSpec:
    """The training rows come first. If no row has an image, no tower is loaded."""
    in_rows = all_rows[0].numbers("image_tokens")
    if spec.config.model.train_vision and not in_rows.any():
        raise InputError("--train-vision needs images, and no row of --data has one.")
    most = max(rows.numbers("image_tokens").max(initial=0) for rows in all_rows)
    if not most:
        return spec
    rows = max(all_rows, key=lambda some: some.numbers("largest_image").max(initial=0))
    images = rows[int(rows.numbers("largest_image").argmax())].images
    largest = max(images, key=lambda image: image.tokens)
    tokens = ImageTokens(largest.tokens, int(most), float(in_rows.mean()))
    return _seeing(replace(spec, largest_image=largest), tokens)


def with_unseen_images(spec: JobSpec) -> JobSpec:
    """For a plan without rows: each has an image of `--max-image-tokens`, or as many as fit."""
    if (limit := spec.given.max_image_tokens) is None:
        if spec.config.model.train_vision:
            raise InputError("To plan for --train-vision, give --data or --max-image-tokens.")
        return spec
    tokens = spec.vision_of("policy").fixed_tokens or limit
    if spec.given.max_prompt_tokens is None:
        given = replace(spec.given, max_prompt_tokens=spec.job.prompt_tokens + tokens)
        spec = replace(spec, given=given).with_default_limits()
    if tokens > (room := spec.job.prompt_tokens - _MARKS):
        raise InputError(
            f"An image of {tokens} tokens does not fit --max-prompt-tokens "
            f"{spec.job.prompt_tokens}."
        )
    return _seeing(spec, ImageTokens(tokens, room, tokens))


def _seeing(spec: JobSpec, tokens: ImageTokens) -> JobSpec:
    policy, roles, sources = spec.vision_of("policy"), [], dict(spec.sources)
    for role in spec.job.roles:
        source = sources[role.name]
        model, vision = source.model, source.vision
        if not role.retokenises and (vision is None or vision.input_format != policy.input_format):
            if role not in spec.critic_roles:
                raise InputError(
                    f"The {role.name} reads the policy's tokens, but {model.name} does not take "
                    "images as the policy does."
                )
            role = replace(role, retokenises=True)
        if vision and not vision.packs and not role.shape.general:
            path, shape = measure_model(model, "its images are not known to allow packed rows")
            role = replace(role, shape=shape)
            model = replace(model, config=path.config)
            sources[role.name] = replace(source, model=model, transform=path.transform)
        roles.append(role)
    return replace(spec, sources=sources).with_job(roles=tuple(roles), images=tokens).with_towers()
