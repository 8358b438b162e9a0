"""An export's tokenizer, and the processor of a multimodal model."""

import copy
import shutil
from pathlib import Path
from typing import Any

from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast

from snugfit.models.source import PROCESSOR_TEMPLATE, ModelSource

_PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json"),
    *("video_preprocessor_config.json", "audio_tokenizer_config.json"),
)


def write_tokenizer(tokenizer: Any, folder: Path, *, for_scoring: bool) -> None:
    tokenizer = _ending_in_stop(tokenizer) if for_scoring else tokenizer
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:  # the library's Rust side reports a full disk as a bare one
        raise OSError(getattr(error, "strerror", error)) from error


def copy_processor(model: ModelSource, folder: Path, *, with_template: bool) -> None:
    """A processor would prefer its own template to the tokenizer's, which the run may have set."""
    names = _PROCESSOR_FILES + (PROCESSOR_TEMPLATE,) * with_template
    for name in names if model.multimodal else ():
        # An adapter with a tokenizer of its own has settled the template.
        is_settled = name == PROCESSOR_TEMPLATE and model.location.file("chat_template.jinja")
        if path := model.location.file(name) or (not is_settled and model.base.file(name)):
            shutil.copyfile(path, folder / name)


def _ending_in_stop(tokenizer: Any) -> Any:
    """A reward model learnt on text that ends in the stop token, so its tokenizer adds that."""
    eos, plain = tokenizer.eos_token_id, tokenizer.encode("a")
    if eos is None or plain[-1:] == [eos]:
        return tokenizer
    # Not through add_eos_token, which drops a start token that is not the declared bos_token.
    start = plain[: len(plain) - len(tokenizer.encode("a", add_special_tokens=False))]
    *opening, stop = names = tokenizer.convert_ids_to_tokens([*start, eos])
    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    backend.post_processor = TemplateProcessing(
        single=[*opening, "$A", stop],
        pair=[*opening, "$A", "$B", stop],
        special_tokens=list(zip(names, [*start, eos], strict=True)),
    )
    # As the generic class: some others, such as GPT-NeoX's, reset the post-processor on load.
    kept = ("chat_template", "model_max_length", "padding_side", "split_special_tokens")
    settings = {name: getattr(tokenizer, name) for name in kept}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, **tokenizer.special_tokens_map, **settings
    )
