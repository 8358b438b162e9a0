import heapq
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snugfit.chat.examples import Example, Response
from snugfit.config import OptimizerOptions
from snugfit.engine.batch import Batch
from snugfit.engine.optim.schedule import scheduled_rate
from snugfit.engine.packs import balance, is_split, pack_batch
from snugfit.models.rows import PackedSequence, Tree

SEEDED = settings(max_examples=100, derandomize=True, deadline=None)


def groups(longest):
    lengths = st.integers(1, longest)
    return st.lists(
        st.tuples(lengths, st.lists(lengths, min_size=1, max_size=4)), min_size=1, max_size=6
    )


@SEEDED
@given(groups(30), st.integers(1, 200), st.integers(1, 3))
def test_packs_hold_every_response_once_within_the_budget(sizes, budget, ranks):
    ids = iter(range(10_000))

    def tokens(count):
        return [next(ids) for _ in range(count)]

    batch = Batch([Example(tokens(p), tuple(Response(tokens(r)) for r in rs)) for p, rs in sizes])
    packs = pack_batch(batch, budget, ranks)
    assert len(packs) % ranks == 0
    assert sorted(row for pack in packs for row in pack.rows) == list(range(len(batch)))
    for pack in packs:
        sequences = [[*tree.prefix, *branch] for tree in pack.trees() for branch in tree.branches]
        assert sequences == [
            [*batch.examples[batch.owners[row]].prompt, *batch.responses[row].ids]
            for row in pack.rows
        ]
        if sum(tree.size for tree in pack.trees()) > budget:
            assert len(pack.rows) == 1
    too_long = any(len(rs) > 1 and p - 1 + sum(rs) + len(rs) > budget for p, rs in sizes)
    assert is_split(batch, budget, None, groups=True) == too_long
    assert (sum(len(pack.trees()) for pack in packs) > len(batch.examples)) == too_long


@SEEDED
@given(st.lists(st.integers(1, 40), max_size=60), st.integers(1, 70), st.integers(1, 3))
def test_balance_takes_the_fewest_bins_in_which_largest_first_fits(sizes, budget, multiple):
    def load(members):
        return sum(sizes[index] for index in members)

    count = multiple * -(-sum(min(size, budget) for size in sizes) // (budget * multiple))
    while True:
        bins = [[] for _ in range(count)]
        for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
            min(bins, key=lambda members: (load(members), members)).append(index)
        if all(len(members) < 2 or load(members) <= budget for members in bins):
            break
        count += multiple
    bins.sort(key=lambda members: (load(members), members), reverse=True)
    assert [own.tolist() for own in balance(sizes, budget, multiple)] == [*map(sorted, bins)]


def test_packing_long_rows_does_not_start_again_for_each_bin():
    with patch("heapq.heapreplace", wraps=heapq.heapreplace) as place:
        assert len(balance([51] * 1000, 100)) == 1000
    assert place.call_count < 20 * 1000


def test_a_prompt_is_computed_once_for_its_group():
    example = Example([1] * 100, (Response([2] * 10),) * 8)
    (pack,) = pack_batch(Batch([example]), 1000, 1)
    assert sum(tree.size for tree in pack.trees()) == 99 + 8 * 11


def test_a_row_is_laid_out_as_its_picture_shows():
    row = PackedSequence.of([Tree([1, 1], [[2, 2], [3, 3, 3]]), Tree([4], [[5]])], length=10)
    assert row.position_ids.tolist() == row.depths.tolist() == [0, 1, 2, 3, 2, 3, 4, 0, 1, 0]
    assert row.visible_until.tolist() == [7, 7, 4, 4, 7, 7, 7, 9, 9, 10]
    assert row.starts.tolist() == [0, 0, 2, 2, 4, 4, 4, 7, 8, 9]
    assert row.roots.tolist() == [0, 0, 0, 0, 0, 0, 0, 7, 7, 9]
    assert row.branch_starts.tolist() == [2, 4, 8]


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.85355, 0.5, 0.14645]),
    ],
)
@pytest.mark.parametrize("warmup", [{"warmup_steps": 2}, {"warmup_fraction": 0.3}], ids=str)
def test_schedules(schedule, rates, warmup):
    options = OptimizerOptions(lr=1.0, lr_schedule=schedule, **warmup)
    assert [scheduled_rate(options, step, 6) for step in range(1, 7)] == pytest.approx(
        rates, abs=1e-5
    )
