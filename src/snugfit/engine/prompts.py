"""Showing a sampled row to a model other than the policy."""

from snugfit.data.examples import Example
from snugfit.data.messages import tools
from snugfit.data.render import Renderer


def renderer_for(example: Example, renderer: Renderer) -> Renderer:
    """With the row's tools. Beside a plain prompt, a column of that name is only data."""
    if isinstance(example.columns["prompt"], str):
        return renderer
    return renderer.with_tools(tools(dict(example.columns)))
