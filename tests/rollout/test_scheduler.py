"""The scheduler alone, with a scripted model and a dictionary for the cache."""

import random
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snugfit.kernels.attention import PAGE_TOKENS
from snugfit.rollout.pages import SCRATCH_PAGE, PagePool
from snugfit.rollout.scheduler import Prefix, Request, Scheduler, pages_for

STOP = -1


def scheduler_of(requests, pages, rows, steps, **options):
    scheduler = Scheduler(PagePool(pages), rows, steps, **options)
    scheduler.add(requests)
    return scheduler


def slots_of(pages, count):
    return [(pages[place // PAGE_TOKENS], place % PAGE_TOKENS) for place in range(count)]


def record(scheduler, work, drawn):
    for request, tokens in zip(work.running, drawn, strict=True):
        request.finished = STOP in tokens
        request.tokens.extend(tokens[: tokens.index(STOP) + 1] if request.finished else tokens)
    return scheduler.end_round()


def run(scheduler, scripts, pages, reply=lambda request: None, rng=None):
    """Write what a model would write, and check that each row reads back only its own tokens.

    With `rng`, replies come after a random number of rounds.
    """
    cache, rounds, waiting = {}, [], []

    def write(pages, tokens, start=0):
        cache.update(zip(slots_of(pages, len(tokens))[start:], tokens[start:], strict=True))

    def read(pages, count):
        return [cache[slot] for slot in slots_of(pages, count)]

    while (work := scheduler.next_round()) or waiting:
        if work:
            for prefix in work.new_prefixes:
                write(prefix.pages, prefix.tokens)
            for request in work.resumed + work.extended:
                write(request.pages, request.past_inputs, request.cached)
            drawn = []
            for request in work.running:
                prefix, done = request.prefix, len(request.tokens)
                assert all(SCRATCH_PAGE < page < pages for page in prefix.pages + request.pages)
                assert read(prefix.pages, len(prefix.tokens)) == prefix.tokens
                assert read(request.pages, done) == request.past_inputs
                drawn.append(scripts[request][done : done + work.steps])
                inputs = [*request.past_inputs, request.next_input, *drawn[-1][:-1]]
                write(request.pages, inputs, done)
            rounds.append(work)
            waiting += record(scheduler, work, drawn)
        seats = [request.seat for request in scripts if request.seat is not None]
        assert len(set(seats)) == len(seats)
        for request in [one for one in waiting if not rng or rng.random() < 0.2]:
            waiting.remove(request)
            if (given := reply(request)) is None:
                scheduler.release(request)
            else:
                request.give(given)
                scheduler.resume(request)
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
    rounds = run(scheduler_of(list(scripts), pages, rows, steps), scripts, pages)
    assert max(len(work.running) for work in rounds) <= rows
    for completion, script in scripts.items():
        assert completion.finished == (STOP in script)
        assert completion.tokens == script[: script.index(STOP) + 1 if STOP in script else None]
        assert not completion.pages and not completion.prefix.pages


@settings(max_examples=50, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 1000),
    spare_pages=st.integers(0, 25) | st.just(99),
    rows=st.integers(1, 9),
    seats=st.integers(1, 9),
    steps=st.sampled_from([1, 16]),
)
def test_turns_survive_any_cache_and_any_delay_and_with_room_none_is_recomputed(
    seed, spare_pages, rows, seats, steps
):
    rng, limit = random.Random(seed), 90
    scripts = scripted(rng, 3, 3, limit, stops=False)
    for script in scripts.values():
        for place in rng.sample(range(limit), 4):
            script[place] = STOP

    def reply(request):
        done = len(request.tokens)
        return scripts[request][done : min(limit - 1, done + 20)] if done < limit else None

    pages = 1 + pages_for(39) + pages_for(limit) + spare_pages
    scheduler = scheduler_of(list(scripts), pages, rows, steps, seats=seats)
    rounds = run(scheduler, scripts, pages, reply, rng)
    assert all(request.tokens == script for request, script in scripts.items())
    assert not any(request.pages or request.prefix.pages for request in scripts)
    assert spare_pages < 99 or not any(work.resumed for work in rounds)
    assert max(len(work.running) for work in rounds) <= min(rows, seats)


@pytest.mark.parametrize("seed", range(40))
def test_rings_get_pages_that_window_layers_have_and_every_turn_still_runs(seed):
    rng, limit, ring = random.Random(seed), 90, 2
    scripts = scripted(rng, 3, 3, limit)
    pages = 1 + pages_for(39) + pages_for(limit) + rng.randrange(9)
    window_pages = rng.randint(1 + 2 * ring, pages)

    def reply(request):
        for held in (request.prefix.pages, request.pages):
            assert all(page < window_pages for page in held[:ring])
        done = len(request.tokens)
        return scripts[request][done : min(limit - 1, done + 20)] if done < limit else None

    scheduler = Scheduler(PagePool(pages, window_pages, ring), 6, 16)
    scheduler.add(scripts)
    run(scheduler, scripts, pages, reply, rng)
    assert all(request.tokens == script for request, script in scripts.items())


def test_a_waiting_request_gives_up_its_pages_before_a_younger_running_one():
    old, young, new = (Request(Prefix([]), 0, [0.0] * 2 * PAGE_TOKENS) for _ in range(3))
    scheduler = scheduler_of([old, young, new], 1 + 3, 3, PAGE_TOKENS)
    record(scheduler, scheduler.next_round(), [[STOP], [5] * PAGE_TOKENS])
    work = scheduler.next_round()
    assert work.running == [young] and old.pages  # a new request takes none from it
    old.give([5] * PAGE_TOKENS)
    scheduler.resume(old)
    record(scheduler, work, [[STOP]])
    assert scheduler.next_round().extended == [old] and not young.pages

    old, young = (Request(Prefix([]), 0, [0.0] * 3 * PAGE_TOKENS) for _ in range(2))
    scheduler = scheduler_of([old, young], 1 + 3, 2, PAGE_TOKENS)
    record(scheduler, scheduler.next_round(), [[STOP], [5] * PAGE_TOKENS])
    record(scheduler, scheduler.next_round(), [[5] * PAGE_TOKENS])
    work = scheduler.next_round()
    assert work.running == [young] and not work.resumed and not old.pages


def test_a_short_cache_preempts():
    scripts = scripted(random.Random(0), 2, 3, 64, stops=False)
    assert any(work.resumed for work in run(scheduler_of(list(scripts), 12, 6, 4), scripts, 12))
    assert all(completion.tokens == script for completion, script in scripts.items())


def test_a_prompts_pages_are_shared_by_its_completions():
    prefix = Prefix(list(range(10 * PAGE_TOKENS)))
    completions = [Request(prefix, 0, [0.0] * PAGE_TOKENS) for _ in range(8)]
    work = scheduler_of(completions, 1 + 10 + 8, 8, PAGE_TOKENS).next_round()
    assert work.new_prefixes == [prefix]
    assert work.running == completions


def test_a_finished_completions_place_is_taken_at_once():
    first, second, third = (Request(Prefix([]), 0, [0.0] * 9) for _ in range(3))
    scheduler = scheduler_of([first, second, third], 9, 2, 1)
    assert (work := scheduler.next_round()).running == [first, second]
    assert record(scheduler, work, [[STOP], [5]]) == [first]
    assert scheduler.next_round().running == [second, third]


def test_requests_are_taken_as_there_is_room_and_admitted_in_linear_time():
    requests = (Request(Prefix([]), 0, [0.0] * 99, row) for row in range(10**9))
    with patch("snugfit.rollout.scheduler.pages_for", wraps=pages_for) as counted:
        assert len(scheduler_of(requests, 9999, 500, 1).next_round().running) == 500
    assert counted.call_count < 5 * 500 and next(requests).row == 500


def test_a_cache_too_small_for_one_completion_is_an_error_and_not_a_hang():
    with pytest.raises(RuntimeError, match="cannot hold"):
        scheduler_of([Request(Prefix([0] * 99), 0, [0.0])], 3, 1, 1).next_round()
