"""The scheduler alone, with a scripted model and a dictionary for the cache."""

import random
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snugfit.kernels.attention import PAGE_TOKENS
from snugfit.rollout.kv_cache import slots_of
from snugfit.rollout.scheduler import SCRATCH_PAGE, Prefix, Request, Scheduler, pages_for

STOP = -1


def run(scheduler, scripts, pages):
    """Write what a model would write, and check that each row reads back only its own tokens."""
    cache, rounds = {}, []
    while work := scheduler.next_round():
        for prefix in work.new_prefixes:
            cache |= dict(
                zip(slots_of(prefix.pages, len(prefix.tokens)), prefix.tokens, strict=True)
            )
        for completion in work.resumed:
            past = completion.past_inputs
            cache |= dict(zip(slots_of(completion.pages, len(past)), past, strict=True))
        drawn = []
        for completion in work.running:
            prefix, done = completion.prefix, len(completion.tokens)
            assert all(SCRATCH_PAGE < page < pages for page in prefix.pages + completion.pages)
            assert [
                cache[slot] for slot in slots_of(prefix.pages, len(prefix.tokens))
            ] == prefix.tokens
            slots = slots_of(completion.pages, done + work.steps)
            assert [cache[slot] for slot in slots[:done]] == completion.past_inputs
            drawn.append(scripts[completion][done : done + work.steps])
            cache |= dict(zip(slots[done:], [completion.next_input, *drawn[-1][:-1]], strict=True))
        rounds.append(work)
        scheduler.record(drawn, drawn, {STOP})
    return rounds


def scripted(rng, prompts, samples, limit, stops=True):
    scripts = {}
    for _ in range(prompts):
        prefix = Prefix([rng.random() for _ in range(rng.randrange(40))])
        for _ in range(samples):
            script = [rng.random() for _ in range(limit)]
            if stops and rng.random() < 0.7:
                script[rng.randrange(limit)] = STOP
            scripts[Request(prefix, rng.random(), [0.0] * limit, tokens=[])] = script
    return scripts


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 1000),
    prompts=st.integers(1, 5),
    samples=st.integers(1, 4),
    limit=st.integers(1, 70),
    spare_pages=st.integers(0, 25),
    rows=st.integers(1, 12),
    steps=st.sampled_from([1, 5, 16]),
)
def test_any_cache_that_holds_one_completion_finishes_all(
    seed, prompts, samples, limit, spare_pages, rows, steps
):
    scripts = scripted(random.Random(seed), prompts, samples, limit)
    pages = 1 + pages_for(39) + pages_for(limit) + spare_pages
    rounds = run(Scheduler(list(scripts), pages, rows, steps), scripts, pages)
    assert max(len(work.running) for work in rounds) <= rows
    for completion, script in scripts.items():
        assert completion.finished == (STOP in script)
        assert completion.tokens == script[: script.index(STOP) + 1 if STOP in script else None]
        assert not completion.pages and not completion.prefix.pages


def test_a_short_cache_preempts():
    scripts = scripted(random.Random(0), 2, 3, 64, stops=False)
    assert any(work.resumed for work in run(Scheduler(list(scripts), 12, 6, 4), scripts, 12))
    assert all(completion.tokens == script for completion, script in scripts.items())


def test_a_prompts_pages_are_shared_by_its_completions():
    prefix = Prefix(list(range(10 * PAGE_TOKENS)))
    completions = [Request(prefix, 0, [0.0] * PAGE_TOKENS) for _ in range(8)]
    work = Scheduler(completions, 1 + 10 + 8, 8, PAGE_TOKENS).next_round()
    assert work.new_prefixes == [prefix]
    assert work.running == completions


def test_a_finished_completions_place_is_taken_at_once():
    first, second, third = (Request(Prefix([]), 0, [0.0] * 9) for _ in range(3))
    scheduler = Scheduler([first, second, third], 9, 2, 1)
    assert scheduler.next_round().running == [first, second]
    scheduler.record([[STOP], [5]], [[0.0], [0.0]], {STOP})
    assert scheduler.next_round().running == [second, third]


def test_requests_are_taken_as_there_is_room_and_admitted_in_linear_time():
    requests = (Request(Prefix([]), 0, [0.0] * 99, row) for row in range(10**9))
    with patch("snugfit.rollout.scheduler.pages_for", wraps=pages_for) as counted:
        assert len(Scheduler(requests, 9999, 500, 1).next_round().running) == 500
    assert counted.call_count < 5 * 500 and next(requests).row == 501


def test_a_cache_too_small_for_one_completion_is_an_error_and_not_a_hang():
    with pytest.raises(RuntimeError, match="cannot hold"):
        Scheduler([Request(Prefix([0] * 99), 0, [0.0])], 3, 1, 1).next_round()
