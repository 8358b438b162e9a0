"""From files to examples that fit the token limits, with an account of the rows left out."""

import logging
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from snugfit.config import RowKind
from snugfit.data.examples import Example, Response, Text
from snugfit.data.layouts import Layout, Record, UnusableRowError, detect_layout
from snugfit.data.prefix import shared_length
from snugfit.data.reading import read_rows, row_error
from snugfit.data.render import Renderer
from snugfit.errors import InputError

logger = logging.getLogger(__name__)

_ROWS_NAMED = 5

_Tokenised = tuple[list[int], tuple[Response, ...]]


@dataclass(frozen=True)
class _Limits:
    prompt: int
    response: int

    def enforce(self, layout: Layout, prompt_tokens: int, response_tokens: int) -> None:
        if not layout.has_own_prompt:
            if prompt_tokens + response_tokens > self.prompt + self.response:
                raise UnusableRowError(
                    f"longer than {self.prompt + self.response} tokens in all; "
                    "raise --max-prompt-tokens or --max-response-tokens"
                )
        elif prompt_tokens > self.prompt:
            raise UnusableRowError(
                f"prompt longer than {self.prompt} tokens; raise --max-prompt-tokens"
            )
        elif response_tokens > self.response:
            raise UnusableRowError(
                f"response longer than {self.response} tokens; raise --max-response-tokens"
            )


def load_examples(
    paths: Sequence[str],
    kind: RowKind,
    renderer: Renderer,
    *,
    max_prompt_tokens: int,
    max_response_tokens: int,
    for_scoring: bool = False,
) -> list[Example]:
    """The rows of JSONL files, tokenised. A row is never cut: it is kept whole, or dropped.

    `for_scoring` tokenises pairs as a reward model will see them once it is trained.
    """
    limits = _Limits(max_prompt_tokens, max_response_tokens)
    examples: list[Example] = []
    drops: list[str] = []
    for path in paths:
        kept, dropped = _load_file(path, kind, renderer, limits, for_scoring)
        examples += kept
        drops += dropped
    if not examples:
        causes = drops or [f"There are no rows in {', '.join(paths) or 'the data'}."]
        raise InputError(" ".join(["No rows are left to use.", *causes]))
    for drop in drops:
        logger.warning(drop)
    return _with_every_column(examples) if kind == "prompts" else examples


def _load_file(
    path: str, kind: RowKind, renderer: Renderer, limits: _Limits, for_scoring: bool
) -> tuple[list[Example], list[str]]:
    """A file's examples, and a sentence for each reason why other rows were dropped."""
    examples = []
    layouts: Counter[str] = Counter()
    dropped: defaultdict[str, list[int]] = defaultdict(list)
    for number, row in read_rows(path):
        try:
            layout = detect_layout(row, kind)
            layouts[layout.name] += 1
            record = layout.read(row, renderer.has_template)
            prompt, responses = _tokenise(record, renderer, for_scoring)
            limits.enforce(layout, len(prompt), max((len(r.ids) for r in responses), default=0))
        except UnusableRowError as reason:
            dropped[str(reason)].append(number)
        except InputError as error:
            raise row_error(path, number, error) from error
        else:
            compact = tuple(Response(array("i", r.ids), r.trained) for r in responses)
            examples.append(Example(array("i", prompt), compact, number, record.columns))
    total = layouts.total()
    names = " and as ".join(layouts) or "empty"
    logger.info("%s: read as %s; kept %d of %d rows.", path, names, len(examples), total)
    return examples, [_describe_drop(path, *drop, total) for drop in dropped.items()]


def _tokenise(record: Record, renderer: Renderer, for_scoring: bool) -> _Tokenised:
    if record.prompt is None:
        prompt, responses = renderer.document(str(record.completions[0]))
    elif not record.completions:
        prompt, responses = renderer.prompt(record.prompt), ()
    elif for_scoring:
        prompt, responses = _as_scored(record.prompt, record.completions, renderer)
    else:
        prompt, responses = renderer.training(record.prompt, record.completions)
    if not all(response.ids for response in responses):
        raise UnusableRowError("no response text to train on")
    return prompt, responses


def _as_scored(prompt: Text, completions: Sequence[Text], renderer: Renderer) -> _Tokenised:
    # Cutting no later than the prompt's end keeps each limit to the part that it is named for.
    prompt_tokens = len(renderer.prompt(prompt))
    texts = [renderer.scoring(prompt, completion) for completion in completions]
    eos = renderer.tokenizer.eos_token_id
    if isinstance(prompt, str) and eos is not None:
        texts = [ids if ids[-1] == eos else [*ids, eos] for ids in texts]
    cut = min(prompt_tokens, shared_length(*(ids[:-1] for ids in texts)))
    if not cut:
        raise UnusableRowError("chosen and rejected share no first token; give them a prompt")
    return texts[0][:cut], tuple(Response(ids[cut:]) for ids in texts)


def _describe_drop(path: str, reason: str, rows: list[int], total: int) -> str:
    named = ", ".join(map(str, rows[:_ROWS_NAMED])) + (", …" if len(rows) > _ROWS_NAMED else "")
    noun = "row" if len(rows) == 1 else "rows"
    return f"{path}: dropped {len(rows)} of {total} rows ({noun} {named}): {reason}."


def _with_every_column(examples: list[Example]) -> list[Example]:
    """Reward functions take columns by keyword, so every batch must have the same ones."""
    blank = dict.fromkeys(column for example in examples for column in example.columns)
    return [replace(example, columns={**blank, **example.columns}) for example in examples]
