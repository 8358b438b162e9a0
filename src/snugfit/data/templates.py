"""The chat templates that have a name, and finding the one that a user asks for."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from snugfit.config.values import user_path
from snugfit.data.chat import in_parts
from snugfit.errors import InputError, first_line
from snugfit.text import read_text

NAMED_TEMPLATES = {
    "tulu": (
        "{% for m in messages %}{{ '<|' + m.role + '|>\\n' + m.content }}"
        "{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}"
        "{% if m.role != 'assistant' or not loop.last %}{{ '\\n' }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
    ),
    "chatml": (
        "{% for m in messages %}"
        "{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
    "hh": (
        "{% for m in messages %}"
        "{{ '\\n\\n' + ('Human' if m.role == 'user' else m.role | capitalize) + ': ' + m.content }}"
        "{% if m.role == 'assistant' and loop.last %}{{ eos_token }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ '\\n\\nAssistant:' }}{% endif %}"
    ),
}


def find_template(given: str, tokenizer: Any, variables: Mapping[str, Any]) -> str:
    """From a name, a file or the Jinja text itself."""
    if given in NAMED_TEMPLATES:
        # Stock apply_chat_template adds no start token, so the exported template must write it.
        is_started = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        return "{{ bos_token }}" * is_started + NAMED_TEMPLATES[given]
    template = given if "{{" in given or "{%" in given else _read(given)
    words = "Does the template show this?"
    question = {"role": "user", "content": words}
    render = partial(
        tokenizer.apply_chat_template, chat_template=template, tokenize=False, **variables
    )
    try:
        shown = render([question])
        if words not in shown:
            shown = render([in_parts(question)])
    except Exception as error:  # A template is a program, and may raise anything.
        raise InputError(f"--chat-template does not render. {first_line(error)}") from error
    if words not in shown:
        raise InputError("--chat-template does not show the content of the messages.")
    return template


def _read(name: str) -> str:
    try:
        return read_text(user_path(name), name)
    except (OSError, ValueError) as error:
        raise InputError(
            f"--chat-template takes {', '.join(NAMED_TEMPLATES)}, Jinja text or a UTF-8 file "
            f"of it. {name} is none of these."
        ) from error
