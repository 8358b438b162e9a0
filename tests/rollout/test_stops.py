"""Strings that end a completion."""

import pytest

from snugfit.rollout.scheduler import Prefix, Request
from snugfit.rollout.stops import StopStrings

from support.jobs import build_trainer
from support.subwords import byte_tokenizer, piece_tokenizer


@pytest.mark.parametrize("tokenizer", [byte_tokenizer, piece_tokenizer])
@pytest.mark.parametrize("stop", [" sun", "é b", "flo"])
def test_a_string_is_found_at_its_last_token_however_rounds_divide_it(tokenizer, stop):
    tokenizer = tokenizer([" sunflower"])
    first, *ids = tokenizer.encode("a sunflower é b flow", add_special_tokens=False)[-12:]
    texts = (tokenizer.decode([first, *ids[:count]]) for count in range(99))
    expected = next(count for count, text in enumerate(texts) if stop in text)
    for done in range(expected):
        request = Request(Prefix([]), first, [], tokens=ids[:done])
        assert StopStrings([stop, "z"], tokenizer).find(request, ids[done:]) == expected - done
    earlier = Request(Prefix([]), first, [], tokens=ids, turn_start=len(ids))
    assert StopStrings([stop], tokenizer).find(earlier, [first]) is None


def test_a_completion_ends_with_its_first_stop_string(tiny, tmp_path):
    free, stopped = (
        build_trainer("grpo", tiny(), tmp_path, log_samples=-1, stop=stop).step(1)[1]
        for stop in (None, ["w4"])
    )
    for whole, part in zip(free, stopped, strict=True):
        ids = whole["completion_ids"]
        end = next((n for n, token in enumerate(ids, 1) if str(token).startswith("4")), None)
        assert part["completion_ids"] == ids[:end]
        assert part["finished"] == (whole["finished"] or end is not None)
    assert free != stopped
