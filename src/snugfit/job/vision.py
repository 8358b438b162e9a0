"""Settling what a job's images mean for its models: who sees them, on which path, at what size."""

import math
from collections.abc import Sequence
from dataclasses import replace

from snugfit.chat.examples import Example
from snugfit.chat.images import image_files
from snugfit.data.dataset import Examples
from snugfit.distributed.ranks import Ranks
from snugfit.errors import InputError
from snugfit.images.files import Size
from snugfit.images.processor import Image, ImageProcessor
from snugfit.job.limits import check_each
from snugfit.job.spec import JobSpec, measure_model
from snugfit.models.image_processing import image_processor
from snugfit.planner.job import ImageTokens, Role

_MARKS = 2
"""The tokens that open and close an image."""
_TOKEN_SIDE = 48
"""No processor has more pixels along the side of a token."""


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
    return _seeing(replace(spec, largest_images={"policy": largest}), tokens)


def with_own_image_tokens(spec: JobSpec, all_rows: Sequence[Examples], ranks: Ranks) -> JobSpec:
    """A reward model or critic of another family may make far more of an image, or less."""
    if not any(rows.numbers("image_tokens").any() for rows in all_rows):
        return spec
    roles, largest_images = [], dict(spec.largest_images)
    for role in spec.job.roles:
        if role.retokenises and (processor := spec.renderers[role.name].images):
            role, largest_images[role.name] = _measured(role, processor, all_rows, ranks)
        roles.append(role)
    return replace(spec, largest_images=largest_images).with_job(roles=tuple(roles))


def _measured(
    role: Role, processor: ImageProcessor, all_rows: Sequence[Examples], ranks: Ranks
) -> tuple[Role, Image]:
    """The role with its own counts for the rows' images, and a blank of its largest."""
    sizes: dict[int, Size] = {}
    growths, totals = {0}, []

    def count(example: Example) -> int:
        images = [*map(processor.measure, image_files(example.columns["prompt"]))]
        sizes.update((image.tokens, image.file.size) for image in images)
        totals.append(total := sum(image.tokens for image in images))
        growths.add(total - sum(image.tokens for image in example.images))
        return total

    most = check_each(count, all_rows, ranks)
    largest, size = max(pair for found in ranks.gather(sizes) for pair in found.items())
    mean = sum(ranks.gather(sum(totals))) / sum(map(len, all_rows))
    images, growth = ImageTokens(largest, most, mean), max(ranks.gather(max(growths)))
    return replace(role, images=images, image_growth=growth), processor.blank(size)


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
    spec = _seeing(spec, ImageTokens(tokens, room, tokens))
    roles = []
    for role in spec.job.roles:
        if role.retokenises and (vision := spec.sources[role.name].vision):
            own = vision.fixed_tokens or limit
            images = ImageTokens(own, room * own // tokens, own)
            role = replace(role, images=images, image_growth=max(0, images.most - room))
        roles.append(role)
    return spec.with_job(roles=tuple(roles))


def with_blank_images(spec: JobSpec) -> JobSpec:
    """For a rehearsal without rows. On the general path, only a processor knows the tensors."""
    if spec.largest_images or (limit := spec.given.max_image_tokens) is None or not spec.job.images:
        return spec
    blanks, side = {}, _TOKEN_SIDE * math.ceil(math.sqrt(limit))
    for role in (spec.job.policy, *(role for role in spec.job.roles if role.retokenises)):
        source, is_policy = spec.sources[role.name], role.name == "policy"
        if source.vision and not source.vision.packs:
            try:
                given = spec.config.model.tokenizer if is_policy else None
                tokenizer = source.model.load_tokenizer(given)
                if processor := image_processor(source.model, tokenizer, spec.config, is_plan=True):
                    blanks[role.name] = processor.blank((side, side))
            except InputError as error:
                raise InputError(f"The {role.name}'s tower cannot be rehearsed: {error}") from error
    return replace(spec, largest_images=blanks)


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
