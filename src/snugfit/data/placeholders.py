"""Finding a row's images among its tokens, by the placeholder ids that stand for them."""

from collections.abc import Sequence
from itertools import accumulate

from snugfit.chat.examples import Text
from snugfit.chat.images import image_files
from snugfit.data.overlong import TokenisedRow
from snugfit.data.render import Renderer
from snugfit.errors import InputError
from snugfit.images.processor import Measured


def images_kept(
    renderer: Renderer, texts: Sequence[Text | None], row: TokenisedRow, ceiling: int
) -> tuple[Measured, ...]:
    """Those of the row's `texts`, less any that follow its last trained token."""
    if not (files := image_files(*texts)) or (images := renderer.images) is None:
        return ()
    measured = [*map(images.measure, files)]
    sequences = [ids for one in row.responses for ids in one.sequences(row.prompt)] or [row.prompt]
    counts = {ids.count(images.placeholder_id) for ids in sequences}
    ends = [*accumulate((image.tokens for image in measured), initial=0)]
    if counts <= {*ends}:
        return tuple(measured[: ends.index(max(counts))])
    if max(map(len, sequences)) > ceiling:
        return ()  # Tokenising broke off within one, and the run will refuse so long a row.
    raise InputError("the row's tokens do not hold each of its images whole, and no more.")


def image_places(renderer: Renderer, prompt: Text, ids: list[int]) -> set[int]:
    """Where the prompt's images lie in its ids, with the control tokens around each."""
    found: set[int] = set()
    if (images := renderer.images) is None:
        return found
    places = [place for place, token in enumerate(ids) if token == images.placeholder_id]
    for file in image_files(prompt):
        tokens = images.measure(file).tokens
        own, places = places[:tokens], places[tokens:]
        found.update(range(own[0], own[-1] + 1) if own else ())
    beside = {near for place in found for near in (place - 1, place + 1)} - found - {-1, len(ids)}
    spelt, controls = renderer.tokenizer.convert_ids_to_tokens, renderer.controls.tokens
    return found | {place for place in beside if spelt(ids[place]) in controls}
