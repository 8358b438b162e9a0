"""`snugfit data`: what the rows become, shown before anything is trained."""

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
from rich.table import Table
from rich.text import Text

from snugfit.chat.examples import Example, Response
from snugfit.config import Config
from snugfit.data.dataset import MOST_ROWS_NAMED, Examples
from snugfit.data.load import load_data
from snugfit.data.render import Renderer
from snugfit.episodes.toolkit import Toolkit
from snugfit.errors import InputError
from snugfit.models.image_processing import image_processor
from snugfit.models.source import ModelSource
from snugfit.terminal.console import results
from snugfit.text import printable

_TRAINED, _CONTEXT = "bold green", "dim"
_BINS = 8
_BAR_WIDTH = 40


def show_data(config: Config, *, as_json: bool, rows_shown: int) -> None:
    if rows_shown < 0:
        raise InputError(f"--show must be at least 0, not {rows_shown}.")
    model = ModelSource.find(config.model.model, config.model.revision)
    tokenizer = model.load_tokenizer(config.model.tokenizer)
    renderer = Renderer(
        tokenizer,
        model.stop_ids(),
        config.data.chat_template,
        template_kwargs=config.data.template_variables,
        images=image_processor(model, tokenizer, config),
    )
    tools = Toolkit(config.episodes).all_schemas if config.episodes else ()
    training, held_out = load_data(config, renderer, positions=model.positions, tools=tools)
    for examples in (training, held_out):
        _check_positions(examples, model)
    if as_json:
        try:
            _print_json(training, renderer, {})
            _print_json(held_out, renderer, {"held_out": True})
            sys.stdout.flush()
        except BrokenPipeError:  # as after `| head`; Python would flush once more as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return
    for index, example in enumerate(training[:rows_shown]):
        title = printable(f"{training.source(index)}, row {example.row}")
        results.print(Text(title, "bold underline"))
        for part in _parts(example, renderer, scored=config.algorithm.head == "scalar"):
            results.print(part)
        results.print()
    results.print(_histogram("Prompt", training.numbers("prompt_tokens")), soft_wrap=False)
    if config.algorithm.rows != "prompts":
        results.print(_histogram("Response", training.numbers("response_tokens")), soft_wrap=False)
    if (sizes := training.numbers("image_tokens")).any():
        results.print(_histogram("A row's image", sizes[sizes > 0]), soft_wrap=False)
    for name, report in training.reports + (held_out.reports if config.data.eval_data else []):
        for line in (report.summary(name), *report.warnings(name, MOST_ROWS_NAMED)):
            results.print(printable(line))
    results.print(f"{len(training)} examples to train on, {len(held_out)} held out.")


def _check_positions(examples: Examples, model: ModelSource) -> None:
    """Tokenising breaks off in such a row, and a run would stop at it."""
    if model.positions and len(over := np.flatnonzero(examples.lengths() > model.positions)):
        more = f", and so are {len(over) - 1} more" if len(over) > 1 else ""
        raise InputError(
            f"{examples.place(int(over[0]))} is longer than the {model.positions} positions of "
            f"{model.name}{more}. Give --max-prompt-tokens and --max-response-tokens, which drops "
            "longer rows, or --overlong keep_start or keep_end, which cuts them."
        )


def _print_json(examples: Examples, renderer: Renderer, marks: dict[str, bool]) -> None:
    for index, example in enumerate(examples):
        shown: dict[str, object] = {"row": example.row, "prompt": _text(example.prompt, renderer)}
        shown["responses"] = [
            "".join(text for text, is_trained in _runs(example.prompt, one, renderer) if is_trained)
            for one in example.responses
        ]
        if any(response.forks for response in example.responses):
            turns = [list(_turns(example, response, renderer)) for response in example.responses]
            shown |= {"prompt": turns[0][0]["prompt"], "turns": turns}
        if example.images:
            shown["image_tokens"] = [image.tokens for image in example.images]
        source = {"source": examples.source(index)} if len(examples.reports) > 1 else {}
        print(json.dumps(shown | source | marks))


def _parts(example: Example, renderer: Renderer, *, scored: bool) -> Iterator[Text]:
    """Brackets mark the trained text too, for where there is no colour."""
    for number, image in enumerate(example.images, start=1):
        yield Text(f"image {number}, {image.tokens} tokens", "cyan")
    prompt = _abridged(_text(example.prompt, renderer), example, renderer)
    yield Text.assemble((f"prompt, {len(example.prompt)} tokens:\n", "cyan"), (prompt, _CONTEXT))
    names = ("chosen", "rejected") if len(example.responses) == 2 else ("response",)
    if example.responses and "label" in example.columns:
        names = (f"response labelled {str(example.columns['label']).lower()}",)
    use = "scored" if scored else "trained"
    for name, response in zip(names, example.responses, strict=False):
        for number, (ids, sequence) in enumerate(response.unforked(example.prompt), start=1):
            which = f", sequence {number} of {len(response.branches)}" if response.forks else ""
            text = Text.assemble((f"{name}{which}, {len(sequence.ids)} tokens, ⟦{use}⟧:\n", "cyan"))
            if ids != list(example.prompt):
                text.append("in the prompt's place: ", "cyan")
                text.append(_abridged(_text(ids, renderer), example, renderer), _CONTEXT)
            for words, is_trained in _runs(ids, sequence, renderer):
                shown = _abridged(words, example, renderer)
                text.append(*((f"⟦{shown}⟧", _TRAINED) if is_trained else (shown, _CONTEXT)))
            yield text


def _turns(example: Example, response: Response, renderer: Renderer) -> Iterator[dict[str, str]]:
    for prompt, sequence in response.unforked(example.prompt):
        before = _text(prompt, renderer)
        for words, is_trained in _runs(prompt, sequence, renderer):
            if is_trained:
                yield {"prompt": before, "trained": words}
            before += words


def _runs(
    prompt: Sequence[int], response: Response, renderer: Renderer
) -> Iterator[tuple[str, bool]]:
    """Each stretch is decoded after the one before, since alone it could lose a leading space."""
    before, start = prompt, 0
    for is_trained, flags in groupby(response.trained or [True] * len(response.ids)):
        ids = response.ids[start : start + len(list(flags))]
        yield _text([*before, *ids], renderer)[len(_text(before, renderer)) :], is_trained
        before, start = ids, start + len(ids)


def _text(ids: Sequence[int], renderer: Renderer) -> str:
    return renderer.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)


def _abridged(text: str, example: Example, renderer: Renderer) -> str:
    """For a terminal, with an image's run of placeholders as one and its count."""
    if renderer.images and example.images:
        token = _text([renderer.images.placeholder_id], renderer)
        run = rf"{re.escape(token)}(?: ?{re.escape(token)})+"
        text = re.sub(run, lambda m: f"{token}×{m[0].count(token)}", text)
    return printable(text)


def _histogram(what: str, lengths: np.ndarray) -> Table:
    shortest, longest = int(lengths.min()), int(lengths.max())
    width = -(-(longest - shortest + 1) // _BINS)
    counts = np.bincount((lengths - shortest) // width)
    table = Table(box=None, padding=(0, 1), show_header=False, title_justify="left", min_width=60)
    table.title = f"{what} tokens: median {np.median(lengths):.0f}, longest {longest}"
    for justify in ("right", "right", "left"):
        table.add_column(justify=justify, no_wrap=True)
    for place, count in enumerate(counts):
        low = shortest + place * width
        bar = "█" * -(-_BAR_WIDTH * int(count) // int(counts.max()))
        table.add_row(f"{low}-{min(low + width - 1, longest)}", str(count), Text(bar, "cyan"))
    return table
