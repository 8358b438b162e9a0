import pytest

from snugfit.data.render import Renderer

START, EOS = 1, 2
THE, SUN, FLOWER, SETS = 3, 4, 5, 7
TERMINATORS = {"chatml": "<|im_end|>", "llama3": "<|eot_id|>", "gemma": "<end_of_turn>"}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def stock_chat(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)


def trained_text(tokenizer, response):
    mask = response.trained or [True] * len(response.ids)
    return tokenizer.decode([i for i, trained in zip(response.ids, mask, strict=True) if trained])


@pytest.mark.parametrize("style", TERMINATORS)
def test_stop_ids_hold_the_declared_ids_eos_and_the_terminator(make_tokenizer, style):
    tokenizer = make_tokenizer("bytes", style)
    terminator = tokenizer.convert_tokens_to_ids(TERMINATORS[style])
    assert Renderer(tokenizer, [9]).stop_ids == {9, EOS, terminator}


def test_a_declared_stop_id_outside_the_vocabulary_is_harmless(make_tokenizer):
    renderer = Renderer(make_tokenizer("words"), [50256])
    assert renderer.training("the", [" sun"])[1][0].ids == [SUN, EOS]


@pytest.mark.parametrize("answer", [" sets", " sets</s>", " sets</s>\n"])
def test_a_plain_response_trains_one_stop_token(make_tokenizer, answer):
    prompt, (response,) = Renderer(make_tokenizer("words")).training("the sun", [answer])
    assert (prompt, response.ids, response.trained) == ([THE, SUN], [SETS, EOS], None)


def test_a_template_without_a_terminator_still_trains_a_stop(make_tokenizer):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    tokenizer = make_tokenizer("bytes", template)
    turns = [assistant("A"), user("B"), assistant("C")]
    _, (response,) = Renderer(tokenizer).training([user("Q")], [turns])
    assert trained_text(tokenizer, response) == " A</s> C</s>"


@pytest.mark.parametrize(
    ("prompt", "completion"),
    [([user("Hi")], [assistant("Yo")]), ("Hi", " Yo"), ("<s>Hi", " Yo"), ("", "<s>Yo")],
    ids=["chat", "plain", "rendered", "rendered without a prompt"],
)
def test_there_is_exactly_one_start_token(make_tokenizer, prompt, completion):
    renderer = Renderer(make_tokenizer("metaspace", "llama3"))
    context, (response,) = renderer.training(prompt, [completion])
    for ids in (
        renderer.prompt(prompt),
        context + response.ids,
        renderer.scoring(prompt, completion),
    ):
        assert ids[0] == START and ids.count(START) == 1


def test_a_template_that_omits_the_start_token_gets_it(make_tokenizer):
    tokenizer = make_tokenizer("metaspace", "chatml")
    stock = stock_chat(tokenizer, [user("Hi")], add_generation_prompt=True)
    assert Renderer(tokenizer).prompt([user("Hi")]) == [START, *stock]


def test_a_declared_but_unused_start_token_is_not_added(gpt2, smollm2):
    for tokenizer in (gpt2, smollm2):
        assert Renderer(tokenizer).prompt("Hi there") == tokenizer("Hi there")["input_ids"]


def test_an_appended_end_token_is_kept_for_scoring_only(make_tokenizer):
    renderer = Renderer(make_tokenizer("words", pattern="<s> $A </s>"))
    assert renderer.prompt("the sun") == [START, THE, SUN]
    assert renderer.training("the sun", [" sets"])[1][0].ids == [SETS, EOS]
    assert renderer.scoring("the sun", " sets") == [START, THE, SUN, SETS, EOS]


def test_an_empty_prompt_is_the_start_token_or_else_eos(make_tokenizer):
    assert Renderer(make_tokenizer("metaspace")).prompt("") == [START]
    assert Renderer(make_tokenizer("bytes")).prompt("") == [EOS]


def test_where_nothing_merges_ids_are_those_of_the_joined_text(lossless_tokenizer):
    tokenizer = lossless_tokenizer
    prompt, (response,) = Renderer(tokenizer).training("The sky is", [" blue, naïvely."])
    joined = tokenizer("The sky is blue, naïvely.")["input_ids"]
    assert prompt + response.ids == [*joined, tokenizer.eos_token_id]


@pytest.mark.parametrize(
    ("prompt", "answers"),
    [("sun", ["flower", " sets"]), ("It is ", ["sunflower", "\n4"]), ("a\n\n", ["\nb", "c"])],
)
def test_merging_tokens_lose_and_repeat_nothing(lossless_tokenizer, prompt, answers):
    tokenizer = lossless_tokenizer
    context, responses = Renderer(tokenizer).training(prompt, answers)
    assert context == tokenizer(prompt)["input_ids"]
    for answer, response in zip(answers, responses, strict=True):
        assert response.trained is None
        assert tokenizer.decode(context + response.ids, skip_special_tokens=True) == prompt + answer


@pytest.mark.parametrize(("prompt", "context"), [("the sun", [THE, SUN]), ("moon", [0])])
def test_words_that_would_join_stay_apart(make_tokenizer, prompt, context):
    ids, (response,) = Renderer(make_tokenizer("words")).training(prompt, ["flower"])
    assert (ids, response.ids) == (context, [FLOWER, EOS])


@pytest.mark.parametrize("kind", ["bytes", "metaspace"])
@pytest.mark.parametrize("style", TERMINATORS)
def test_only_assistant_text_and_terminators_are_trained(make_tokenizer, kind, style):
    tokenizer = make_tokenizer(kind, style, pattern="$A")
    prompt = [{"role": "system", "content": "Rules"}, user("Echo é")]
    turns = [assistant("Echo é"), user("user"), assistant("assistant, 4"), user("Thanks")]
    context, (response,) = Renderer(tokenizer).training(prompt, [turns])

    end = TERMINATORS[style]
    ids = context + response.ids
    assert context == stock_chat(tokenizer, prompt, add_generation_prompt=True)
    assert ids == stock_chat(tokenizer, prompt + turns)[: len(ids)]
    assert trained_text(tokenizer, response) == f"Echo é{end}assistant, 4{end}"
    assert response.trained[-1]


def test_a_published_template_is_masked(smollm2):
    turns = [assistant("\nOne."), user("More"), assistant("Two.")]
    context, (response,) = Renderer(smollm2).training([user("Count")], [turns])
    rendered = smollm2.apply_chat_template([user("Count"), *turns], tokenize=False)
    assert smollm2.decode(context + response.ids) + "\n" == rendered
    assert trained_text(smollm2, response) == "\nOne.<|im_end|>Two.<|im_end|>"


def test_reasoning_that_leaves_the_history_is_trained_in_a_branch(make_tokenizer, turns_of):
    tokenizer = make_tokenizer("bytes", "reasoning")
    turns = [assistant("<think>a</think>One"), user("More"), assistant("<think>b</think>Two")]
    context, (response,) = Renderer(tokenizer).training([user("Count")], [turns])
    prompts = [user("Count")], [user("Count"), *turns[:2]]
    assert [(ids, tokenizer.decode(own)) for ids, own in turns_of(context, response)] == [
        (stock_chat(tokenizer, asked, add_generation_prompt=True), turn["content"] + "<|im_end|>")
        for asked, turn in zip(prompts, turns[::2], strict=True)
    ]


def test_reasoning_that_the_prompt_opens_is_closed_before_the_answer(make_tokenizer):
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant:<think>{% endif %}"
    )
    tokenizer = make_tokenizer("bytes", template)
    context, responses = Renderer(tokenizer).training([user("Q")], ["A", "<think>so</think>B"])
    assert tokenizer.decode(context) == "user:Q</s>assistant:<think>"
    assert [trained_text(tokenizer, response) for response in responses] == [
        "\n</think>\n\nA</s>",
        "so</think>B</s>",
    ]


def test_a_final_assistant_message_is_continued(smollm2):
    renderer = Renderer(smollm2)
    prompt = [user("Colour?"), assistant("It is")]
    context, (response,) = renderer.training(prompt, [[assistant(" blue")]])
    assert context == renderer.prompt(prompt)
    assert context == stock_chat(smollm2, prompt, continue_final_message=True)
    assert trained_text(smollm2, response) == " blue<|im_end|>"
    whole = stock_chat(smollm2, [user("Colour?"), assistant("It is blue")])
    assert renderer.scoring(prompt, [assistant(" blue")]) == whole


def test_scoring_equals_standalone_scoring(smollm2, gpt2):
    prompt, reply = [user("Hi")], [assistant("Hello")]
    assert Renderer(smollm2).scoring(prompt, reply) == stock_chat(smollm2, prompt + reply)
    assert Renderer(gpt2).scoring(prompt, reply) == gpt2("Hi\n\nHello")["input_ids"]
    assert Renderer(gpt2).scoring("It is ", "blue") == gpt2("It is blue")["input_ids"]


def test_aligned_tokens_end_where_their_characters_do(make_tokenizer):
    tokenizer = make_tokenizer("metaspace")
    prompt, ids, ends = Renderer(tokenizer).aligned("sun", "fé flower")
    assert prompt == tokenizer("sun")["input_ids"]
    assert tokenizer.convert_ids_to_tokens(ids) == ["f", "<0xC3>", "<0xA9>", "▁flower"]
    assert ends == [1, 2, 2, 9]


def test_aligned_prompt_ids_depend_on_the_prompt_alone(gpt2):
    renderer = Renderer(gpt2)
    prompt = gpt2("Hi\n\n")["input_ids"]
    assert renderer.aligned([user("Hi")], "") == (prompt, [], [])
    reply = "Hello  there"
    assert renderer.aligned([user("Hi")], reply) == (prompt, gpt2(reply)["input_ids"], [5, 6, 12])
