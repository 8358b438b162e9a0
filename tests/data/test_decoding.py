import random
from unittest import mock

from snugfit.data.render import Renderer


def spelled(tokenizer, text):
    """Ids that follow a prompt, so that no start token or space marker is added."""
    head = len(tokenizer("\n")["input_ids"])
    return tokenizer("\n" + text)["input_ids"][head:]


def test_text_keeps_its_spaces_and_loses_special_tokens(lossless_tokenizer):
    renderer = Renderer(lossless_tokenizer)
    stop = lossless_tokenizer.eos_token_id
    prompt = renderer.prompt("Hi") + [stop] * 20
    completion = [stop, *spelled(lossless_tokenizer, " flower , isn 't it ?"), stop]
    assert renderer.completion_text(prompt, completion) == " flower , isn 't it ?"


def test_an_ordinary_stop_token_is_removed_only_at_the_end(gpt2):
    (dot,) = gpt2(".")["input_ids"]
    assert Renderer(gpt2, [dot]).completion_text([0], gpt2("a. b.")["input_ids"]) == "a. b"


def test_a_prompt_of_multi_byte_characters_does_not_spoil_the_text(lossless_tokenizer):
    renderer = Renderer(lossless_tokenizer)
    completion = spelled(lossless_tokenizer, "語é")
    assert renderer.completion_text(renderer.prompt("日本" * 9), completion) == "語é"


def test_offsets_follow_sampled_pieces_and_half_characters(make_tokenizer):
    tokenizer = make_tokenizer("metaspace")
    renderer = Renderer(tokenizer)
    pieces = ["▁su", "n", "<0xC3>", "<0xA9>", "a", "<0xE6>", "</s>"]
    prompt, completion = renderer.prompt("the"), tokenizer.convert_tokens_to_ids(pieces)
    assert renderer.completion_text(prompt, completion) == " sunéa\ufffd"
    assert renderer.completion_offsets(prompt, completion) == [0, 3, 4, 4, 5, 6, 6]


def test_random_tokens_agree_with_decoding_everything(lossless_tokenizer):
    tokenizer = lossless_tokenizer
    renderer = Renderer(tokenizer)
    prompt = renderer.prompt("A prompt that is longer than the part which is decoded")

    def added(ids):
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return tokenizer.decode(prompt + ids, **options)[len(tokenizer.decode(prompt, **options)) :]

    generator = random.Random(0)
    for _ in range(50):
        # Low ids are mostly single bytes, which make the most broken characters.
        completion = generator.choices(range(min(len(tokenizer), 400)), k=24)
        text = renderer.completion_text(prompt, completion)
        offsets = renderer.completion_offsets(prompt, completion)
        assert text == added(completion)
        assert len(offsets) == len(completion) and offsets == sorted(offsets)
        prefixes = []
        for index, offset in enumerate(offsets):
            before = added(completion[:index])
            prefixes.append(before)
            # With byte fallback, half a character hides the complete ones just before it.
            assert any(prefix.startswith(text[:offset]) for prefix in prefixes)
            if text.startswith(before) and not before.endswith("\ufffd"):
                assert offset == len(before)


def test_work_grows_with_the_completion_and_not_with_the_prompt(make_tokenizer):
    tokenizer = make_tokenizer("bytes")
    renderer = Renderer(tokenizer)
    prompt, completion = renderer.prompt("a" * 50_000), spelled(tokenizer, "é日 " * 200)
    with mock.patch.object(tokenizer, "decode", wraps=tokenizer.decode) as decode:
        renderer.completion_offsets(prompt, completion)
    assert sum(len(call.args[0]) for call in decode.call_args_list) < 10 * len(completion)
