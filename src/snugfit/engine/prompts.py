"""Showing a sampled row to a model other than the policy."""

from snugfit.data.examples import Example
from snugfit.data.keys import template_variables
from snugfit.data.messages import tools
from snugfit.data.render import Renderer


def renderer_for(example: Example, renderer: Renderer) -> Renderer:
    """With the row's tools and template variables. Beside a plain prompt, those are only data."""
    if isinstance(example.columns["prompt"], str):
        return renderer
    return renderer.for_row(tools(dict(example.columns)), template_variables(example.columns))
