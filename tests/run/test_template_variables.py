"""A template's variables are an option, and its date is the run's."""

from contextlib import contextmanager
from datetime import date

import pytest

from snugfit import InputError
from snugfit.cli.main import _job
from snugfit.resume import resuming

from support.jobs import job_options, train
from support.runs import assert_same_run, config_of, metrics, run_on

TURNS = "{% for m in messages %}{{ m.content }} {% endfor %}"
ROWS = [
    {"messages": [{"role": "user", "content": f"w{n}"}, {"role": "assistant", "content": "w4"}]}
    for n in range(3, 7)
]
VALUES = {"think": False, "budget": 3, "effort": "low", "code": "7", "tags": ["a"], "note": "a=b c"}


def test_flags_a_config_and_python_give_the_same_variables(tmp_path):
    file = tmp_path / "job.yaml"
    file.write_text(
        "chat_template_kwargs:\n"
        "  {think: no, budget: 3, effort: low, code: '7', tags: [a], note: a=b c}"
    )

    def from_flags(*words):
        arguments = ["sft", "--model", "m", "--chat-template-kwargs", *words]
        return _job(arguments, "train", lambda _: None)[0]

    configs = [
        from_flags("think=False", "budget=3", "effort=low", 'code="7"', 'tags=["a"]', "note=a=b c"),
        from_flags(
            '{"think": false, "budget": 3, "code": "7", "tags": ["a"]}', "effort=low", "note=a=b c"
        ),
        config_of("sft", {"model": "m", "config": file}),
        config_of("sft", {"model": "m", "chat_template_kwargs": VALUES}),
    ]
    assert [config.data.template_variables for config in configs] == [VALUES] * 4
    assert len({config.data for config in configs}) == 1


@pytest.mark.parametrize("given", ["think", "=1", {"think": print}, {"a b": 1}])
def test_what_is_no_variable_is_refused(given):
    with pytest.raises(InputError, match="--chat-template-kwargs"):
        config_of("sft", {"model": "m", "chat_template_kwargs": given})


def test_the_variables_reach_the_template_and_may_not_change(tiny, tmp_path):
    options = {"data": ROWS, "chat_template": "{{ 'w9 ' * pad }}" + TURNS, "steps": 1}
    result = train("sft", tiny(), tmp_path, chat_template_kwargs={"pad": 5}, **options)
    assert result.metrics[0]["tokens"] == 4 * (5 + 3)
    with pytest.raises(InputError, match=r"\['pad=5'\] then, \['pad=6'\] now"):
        train("sft", tiny(), tmp_path, chat_template_kwargs="pad=6", **options)


def test_a_run_keeps_the_date_that_its_first_rank_began_on(tiny, tmp_path):
    def on(*days):
        def fault(ranks):
            class Date(date):
                @classmethod
                def today(cls):
                    return date(2030, 1, days[ranks.rank])

            patch = pytest.MonkeyPatch()
            patch.setattr(resuming, "date", Date)
            try:
                yield
            finally:
                patch.undo()

        return contextmanager(fault)

    changes = {"data": ROWS, "chat_template": "w{{ strftime_now('%d') }} " + TURNS, "steps": 3}
    whole = run_on(2, "sft", job_options("sft", tiny(), tmp_path / "whole", **changes), on(11, 11))
    options = job_options("sft", tiny(), tmp_path, **changes)
    run_on(2, "sft", options | {"steps": 2}, on(11, 12))
    assert_same_run(run_on(2, "sft", options, on(13, 14)), whole)
    other = run_on(1, "sft", job_options("sft", tiny(), tmp_path / "other", **changes), on(12))
    assert metrics(other)[0]["loss"] != pytest.approx(metrics(whole)[0]["loss"])
