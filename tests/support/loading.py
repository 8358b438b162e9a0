"""Loading data by the names of its options."""

from snugfit.data.load import load_examples
from snugfit.data.overlong import Limits
from snugfit.data.splits import stage_range
from snugfit.data.tokenising import Recipe
from snugfit.readers.rows import parse_renames


def load_sources(
    sources,
    kind,
    renderer,
    *,
    max_prompt_tokens=None,
    max_response_tokens=None,
    positions=None,
    for_scoring=False,
    overlong="drop",
    columns=(),
    stage_shares=(),
    held_out=False,
):
    limits = Limits(max_prompt_tokens, max_response_tokens, overlong, positions)
    stage = stage_range(stage_shares, kind)
    recipe = Recipe(kind, limits, for_scoring, parse_renames(columns), stage)
    return load_examples(sources, recipe, renderer, held_out)
