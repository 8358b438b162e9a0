import pytest

from snugfit.errors import InputError

START, STOP = 1, 2
THE, SUN, FLOWER = 3, 4, 5
CUTTING = ["keep_start", "keep_end"]


@pytest.fixture(scope="module")
def words(make_tokenizer):
    return make_tokenizer("words", pattern="<s> $A")


def ids(example):
    return [list(example.prompt), *(list(response.ids) for response in example.responses)]


@pytest.mark.parametrize(
    ("policy", "prompt", "side"),
    [
        ("keep_start", [START, THE, *[SUN] * 30], "first"),
        ("keep_end", [START, *[SUN] * 30, FLOWER], "last"),
    ],
)
def test_cutting_a_prompt_keeps_the_answer(examples_of, words, caplog, policy, prompt, side):
    rows = [{"prompt": "the" + " sun" * 37 + " flower", "completion": " the" * 4}]
    with pytest.raises(InputError, match=r"No rows are left.*\(row 1\): prompt longer than 32"):
        examples_of(rows, tokenizer=words, limit=32)
    (example,) = examples_of(rows, tokenizer=words, limit=32, overlong=policy)
    assert ids(example) == [prompt, [THE] * 4 + [STOP]]
    assert f"cut 1 of 1 rows (row 1): prompt cut to its {side} 32 tokens" in caplog.text


@pytest.mark.parametrize("for_scoring", [False, True])
@pytest.mark.parametrize("policy", CUTTING)
def test_a_pair_that_cutting_makes_equal_is_dropped(
    examples_of, words, caplog, policy, for_scoring
):
    late = {"prompt": "the", "chosen": " sun" * 32 + " the", "rejected": " sun" * 32 + " flower"}
    rows = [late, late | {"rejected": " flower"}]
    (example,) = examples_of(rows, "pairs", words, 32, overlong=policy, for_scoring=for_scoring)
    assert (example.row, ids(example)) == (2, [[START, THE], [SUN] * 32, [FLOWER, STOP]])
    assert "dropped 1 of 2 rows (row 1): chosen and rejected differ only after 32" in caplog.text


@pytest.mark.parametrize(
    ("policy", "kept"), [("keep_start", [THE, SUN, SUN]), ("keep_end", [SUN, FLOWER, STOP])]
)
def test_a_document_keeps_the_chosen_side(examples_of, words, policy, kept):
    (example,) = examples_of(
        [{"text": "the sun sun sun flower"}], "responses", words, 2, overlong=policy
    )
    assert ids(example) == [[START], kept]


def test_a_cut_conversation_still_calls_on_the_assistant(examples_of, shown):
    rows = [{"prompt": [{"role": "user", "content": "abcdefghijklmnop"}]}]
    (example,) = examples_of(rows, "prompts", limit=22, overlong="keep_start")
    assert shown(example) == ["<|im_start|>user\nabc<|im_end|>\n<|im_start|>assistant\n"]


@pytest.mark.parametrize("policy", CUTTING)
def test_no_limit_leaves_an_empty_target_or_an_overlong_row(examples_of, policy):
    turns = [{"role": role, "content": "abcdefgh"} for role in ("user", "assistant") * 2]
    rows = [{"messages": turns}, {"prompt": turns[:1], "completion": turns[1:]}, {"text": "abcdef"}]
    for limit in (1, 2, 7, 15, 25, 36):
        examples = examples_of(rows, limit=limit, overlong=policy)
        assert len(examples) == 3
        for example in examples:
            (response,) = example.responses
            assert example.prompt and len(example.prompt) + len(response.ids) <= 2 * limit
            assert response.ids and (response.trained is None or response.trained[-1])


def test_a_cut_that_would_leave_only_context_drops_the_row(examples_of):
    ask, reply = {"role": "user", "content": "Q" * 50}, {"role": "assistant", "content": "A"}
    rows = [{"prompt": [{"role": "system", "content": "S"}], "completion": [ask, reply]}]
    with pytest.raises(InputError, match="nothing to train on within the limit"):
        examples_of(rows, limit=30, overlong="keep_start")
