from datetime import datetime

import pytest

from snugfit.config.values import read_assignments
from snugfit.data.render import Renderer
from snugfit.errors import InputError
from snugfit.layouts.keys import template_variables

from support.subwords import byte_tokenizer

QUESTION = [{"role": "user", "content": "Hello"}]
TURNS = "{% for m in messages %}{{ m.content }}{% endfor %}"
MORNING, EVENING = datetime(2024, 2, 9, 8, 5), datetime(2024, 2, 9, 20, 30)


def renderer(opening, **options):
    return Renderer(byte_tokenizer(), chat_template=opening + TURNS, **options)


def shown(renderer):
    return renderer.tokenizer.decode(renderer.prompt(QUESTION), skip_special_tokens=True)


@pytest.mark.parametrize(
    ("opening", "expected"),
    [
        ("{{ strftime_now('%d %b %Y') }}", "09 Feb 2024"),
        ('  {% if strftime_now is defined %}{{ strftime_now("%B %-d") }}{% endif %}', "February 9"),
        ("{% set form = '%H:%M' %}{{ strftime_now(form) }}", "08:05"),
        ("{{ strftime_now('%d') | int - 1 }}", "8"),
    ],
)
def test_a_template_is_told_the_given_time(opening, expected):
    assert shown(renderer(opening, now=MORNING)) == expected + "Hello"


@pytest.mark.parametrize("word", ["no", "Off", "0", "false", '"false"'])
def test_thinking_is_switched_off_by_any_word_for_it(word):
    row = {"chat_template_kwargs": {"enable_thinking": word.strip('"'), "effort": "no"}}
    assert template_variables(row) == {"enable_thinking": False, "effort": "no"}
    assert read_assignments([f"enable_thinking={word}"], "")["enable_thinking"] is False
    with pytest.raises(InputError, match="enable_thinking takes true or false, not 'maybe'"):
        read_assignments(["enable_thinking=maybe"], "")


def test_the_identity_follows_only_as_much_of_the_time_as_the_template_writes():
    def identities(opening):
        times = MORNING, EVENING, datetime(2024, 2, 10)
        return len({renderer(opening, now=now).identity for now in times})

    assert identities("") == 1
    assert identities("{{ strftime_now('%Y-%m-%d') }}") == 2
    assert identities("{{ strftime_now('%d, %H:%M') }}") == 3


def test_variables_reach_the_template_and_the_identity():
    calm, keen = (renderer("{{ mood }}", template_kwargs={"mood": m}) for m in ("calm ", "keen "))
    assert (shown(calm), shown(keen)) == ("calm Hello", "keen Hello")
    assert calm.identity != keen.identity


@pytest.mark.parametrize("name", ["moood", "tokenize", "messages", "add_generation_prompt"])
def test_a_variable_that_the_template_cannot_be_given_is_refused_by_name(name):
    with pytest.raises(InputError, match=name):
        renderer("{{ mood }}", template_kwargs={name: True})
