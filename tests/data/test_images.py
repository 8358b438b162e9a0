"""Rows with images, from their layouts to token ids and the tower's inputs."""

import base64
import csv
import functools
import io
import itertools
import json
import logging
import shutil
import weakref
from pathlib import Path

import datasets
import PIL.Image
import pytest
import torch
import transformers
from transformers import AutoConfig, AutoProcessor
from transformers.image_utils import load_image

from snugfit.config.values import RowsInMemory
from snugfit.data import caching
from snugfit.data.load import DataLoader
from snugfit.data.render import Renderer
from snugfit.episodes.toolkit import with_columns
from snugfit.errors import InputError
from snugfit.images import ahead, files
from snugfit.models.image_processing import image_processor
from snugfit.models.source import ModelSource

from support.images import image_ids, picture, stock_inputs, stock_processor, write_processor
from support.loading import load_sources
from support.multimodal import whole_config
from support.runs import config_of
from support.tiny import VOCABULARY, edit_json, tiny_config, write_rows

TOWERS = {
    "qwen3_vl": {"patch_size": 2},
    "qwen3_5": {"patch_size": 2},
    "gemma3": {"patch_size": 2, "image_size": 8},
    "gemma4": {"patch_size": 2, "pooling_kernel_size": 2},
    "llava": {"patch_size": 2, "image_size": 8, "model_type": "clip_vision_model"},
}
PLACEHOLDER = VOCABULARY - 1
IMAGE = {"type": "image"}
WIDE, TALL = picture(30, 17), picture(8, 12, seed=1)


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def said(words):
    return {"role": "assistant", "content": words}


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(encoded(image)).decode()


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def folder(family):
        if family == "gemma4" and not (
            transformers.utils.is_torchvision_available() or is_recent()
        ):
            pytest.skip("this transformers' processor for Gemma-4 needs torchvision")
        place = tmp_path_factory.mktemp(family)
        text_family = "llama" if family == "llava" else f"{family}_text"
        changes = image_ids(family) | ({"mm_tokens_per_image": 4} if family == "gemma3" else {})
        config = whole_config(
            family,
            tiny_config(text_family),
            vision_config=TOWERS[family.removesuffix("_moe")],
            **changes,
        )
        config.save_pretrained(place)
        return write_processor(place, family)

    return folder


def copy(folder, place, *left_out):
    shutil.copytree(folder, place, ignore=shutil.ignore_patterns(*left_out), dirs_exist_ok=True)


def is_recent():
    return not transformers.__version__.startswith("5.17.")


@functools.cache
def renderer_of(folder, most=None, is_plan=False):
    model = ModelSource.find(folder)
    tokenizer = model.load_tokenizer()
    config = config_of("sft", {"model": folder, "max_image_tokens": most})
    images = image_processor(model, tokenizer, config, is_plan=is_plan)
    return Renderer(tokenizer, images=images)


@pytest.fixture
def load(folder_of):
    def examples(source, kind="responses", family="qwen3_vl", most=None, **options):
        entry = RowsInMemory(source) if not isinstance(source, str | Path) else str(source)
        return load_sources([entry], kind, renderer_of(folder_of(family), most), **options)

    return examples


def asking(images, *parts):
    parts = parts or (*[IMAGE] * len(images), text("w6"))
    return {"messages": [user(*parts), said("w7")], "images": images}


def whole(example, side=0):
    return [*example.prompt, *example.responses[side].ids]


def is_same(first, second):
    return (whole(first), first.images) == (whole(second), second.images)


def assert_as_stock(example, stock, tolerance=0.0):
    assert whole(example) == stock.input_ids[0].tolist()
    assert sum(image.tokens for image in example.images) == whole(example).count(PLACEHOLDER)
    inputs = [image.inputs() for image in example.images]
    names = {name for name in stock if "pixel" in name or "image" in name}
    assert {name for one in inputs for name in one} == names
    for name in names:
        ours = torch.cat([one[name] for one in inputs])
        assert ours.shape == stock[name].shape
        assert (ours - stock[name]).float().abs().mean() <= tolerance * ours.is_floating_point()


def rows_of_each_count():
    later = [user(IMAGE, text("w6")), said("w7"), user(text("w8"), IMAGE), said("w9")]
    return [
        asking([]),
        asking([WIDE]),
        asking([TALL, WIDE], text("w8"), IMAGE, IMAGE, text("w9")),
        {"messages": later, "images": [WIDE, TALL]},
    ]


@pytest.mark.parametrize("family", TOWERS)
def test_ids_and_inputs_are_the_stock_processors(folder_of, load, family):
    rows, processor = rows_of_each_count(), stock_processor(folder_of(family))
    for row, example in zip(rows, load(rows, family=family), strict=True):
        assert_as_stock(example, stock_inputs(None, row["messages"], row["images"], processor))


@pytest.mark.gpu
@pytest.mark.parametrize("family", TOWERS)
def test_ids_and_inputs_are_the_whole_processors(folder_of, load, family, tmp_path):
    """With torchvision, whose resampling differs from Pillow's by a level or two of 255."""
    pytest.importorskip("torchvision")
    processor = AutoProcessor.from_pretrained(with_other_parts(folder_of(family), tmp_path))
    # AutoTokenizer would rebuild the tiny one as its family's own kind.
    processor.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    rows = rows_of_each_count()
    for row, example in zip(rows, load(rows, family=family), strict=True):
        assert_as_stock(
            example, stock_inputs(None, row["messages"], row["images"], processor), 0.02
        )


def with_other_parts(folder, place):
    """The settings for video and sound that the hub's folders have too."""
    copy(folder, place)
    family = AutoConfig.from_pretrained(folder).model_type
    if family.startswith("qwen"):
        transformers.Qwen3VLVideoProcessor().save_pretrained(place)
    elif family == "gemma4":
        video, sound = (
            transformers.Gemma4VideoProcessor(),
            transformers.Gemma4AudioFeatureExtractor(),
        )
        parts = {"video_processor": video, "feature_extractor": sound}
        parts = {name: json.loads(part.to_json_string()) for name, part in parts.items()}
        edit_json(place / "processor_config.json", **parts)
    return place


@pytest.mark.parametrize(
    ("family", "template"),
    [
        ("qwen3_vl", "qwen3_vl"),
        ("qwen3_5", "qwen3_5_nothink"),
        ("gemma3", "gemma3"),
        ("gemma4", "gemma4"),
    ],
)
def test_each_turn_follows_the_stock_prompt_under_a_published_template(
    folder_of, stock_template, turns_of, tmp_path, family, template
):
    tokenizer, named = stock_template(template), stock_processor(folder_of(family)).tokenizer
    tokens = {name: getattr(named, name) for name in named.SPECIAL_TOKENS_ATTRIBUTES}
    tokens = {k: v for k, v in tokens.items() if k[:3] not in ("bos", "eos", "pad", "unk") and v}
    tokenizer.add_tokens(list(tokens.values()), special_tokens=True)
    tokenizer._set_model_specific_special_tokens(tokens)
    config = AutoConfig.from_pretrained(folder_of(family))
    config.image_token_id = tokenizer.image_token_id
    config.save_pretrained(tmp_path)
    folder = write_processor(tmp_path, family, tokenizer)
    first = [{"role": "system", "content": "Be brief."}, user(IMAGE, text(" What is it?"))]
    second = [*first, said("A cat."), user(text("And this?\n"), IMAGE)]
    row = {"messages": [*second, said("A dog.")], "images": [WIDE, TALL]}
    (example,) = load_sources([RowsInMemory([row])], "responses", renderer_of(folder))
    turns, processor = turns_of(example.prompt, example.responses[0]), stock_processor(folder)
    for (before, _), prompt, count in zip(turns, (first, second), (1, 2), strict=True):
        shown = row["images"][:count]
        stock = stock_inputs(None, prompt, shown, processor, add_generation_prompt=True)
        assert before == stock.input_ids[0].tolist()
    assert len(example.images) == 2


def test_an_image_of_more_text_than_is_tokenised_at_once_stays_whole(folder_of, tmp_path):
    copy(folder_of("qwen3_vl"), tmp_path)
    edit_json(tmp_path / "preprocessor_config.json", max_pixels=1 << 20)
    row, folder = asking([picture(440, 440), TALL]), str(tmp_path)
    (example,) = load_sources([RowsInMemory([row])], "responses", renderer_of(folder))
    assert example.images[0].tokens == 110 * 110
    assert_as_stock(example, stock_inputs(folder, row["messages"], row["images"]))


def test_grids_are_rows_and_columns_of_tokens(load):
    (qwen,), (gemma,) = (load([asking([WIDE])], family=name) for name in ("qwen3_vl", "gemma4"))
    assert (qwen.images[0].grid, gemma.images[0].grid) == ((4, 8), (6, 11))


def test_every_spelling_of_a_row_gives_one_example(load, tmp_path):
    (tmp_path / "in").mkdir()
    WIDE.save(path := tmp_path / "in" / "wide one.png")
    name, reply, url = "in/wide one.png", said("w7"), data_url(WIDE)
    idle = [{"type": "image", "text": None, "index": 0}, text("w6") | {"index": None}]
    shared = [{"from": "human", "value": "<image>w6"}, {"from": "gpt", "value": "w7"}]
    parts = [
        {"type": "image", "image": name},
        {"type": "image", "path": name},
        {"type": "image", "url": path.as_uri()},
        {"type": "image", "base64": url.partition(",")[2]},
        {"type": "image_url", "image_url": {"url": url, "detail": "high"}},
        {"type": "input_image", "image_url": url},
    ]
    rows = [
        *(asking([given]) for given in (name, str(path), url, {"bytes": None, "path": name})),
        *({"messages": [user(part, text("w6")), reply]} for part in parts),
        {"messages": [user(*idle), reply], "images": [name]},
        {"messages": [{"role": "user", "content": "w6", "images": [name]}, reply]},
        {"conversations": shared, "image": name},
        {"prompt": [user(IMAGE, text("w6"))], "completion": [reply], "Images": json.dumps([name])},
        {"prompt": "w6", "completion": "w7", "image": name, "images": []},
        {"question": "w6", "answer": "w7", "images": str([name])},
        {"instruction": "<image>w6", "output": "w7", "images": [name]},
    ]
    found = list(load(write_rows(tmp_path / "rows.jsonl", rows)))
    with (tmp_path / "rows.csv").open("w") as file:
        csv.writer(file).writerows([("photo", "prompt", "completion"), (name, "w6", "w7")])
    found += load(tmp_path / "rows.csv", columns=["images=photo"])
    found += load([asking([given]) for given in (encoded(WIDE), path, PIL.Image.open(path))])
    (expected,) = load([asking([WIDE])])
    assert [is_same(example, expected) for example in found] == [True] * (len(rows) + 4)


def test_a_data_sets_image_columns_are_read_in_memory_saved_and_as_parquet(load, tmp_path):
    (expected,), row = load([asking([WIDE])]), {"prompt": "w6", "completion": "w7"}
    single = datasets.Dataset.from_list([row | {"image": WIDE}])
    several = datasets.Dataset.from_list([row | {"images": [WIDE]}])
    several.save_to_disk(tmp_path / "saved")
    single.to_parquet(tmp_path / "rows.parquet")
    for source in (single, several, tmp_path / "saved", tmp_path / "rows.parquet"):
        assert is_same(load(source)[0], expected)
    assert isinstance(several[0]["images"][0], PIL.Image.Image), "the user's own is left as it was"
    with pytest.raises(InputError, match=r"'photo' holds images. .* --columns images=photo"):
        load(single.rename_column("image", "photo"))
    remote = datasets.Dataset.from_list([row | {"image": "http://127.0.0.1:9/a.png"}])
    with pytest.raises(InputError, match=r"row 1: .* none is fetched"):
        load(remote.cast_column("image", datasets.Image()))
    assert not load(single, columns=["ignore=image"])[0].images


LONG = "word" * 999 + ".png"


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_images_in_a_column_of_any_name_are_not_passed_over(kind, load, tmp_path):
    WIDE.save(path := tmp_path / f"one.{kind}", kind)
    row, content = {"prompt": "w6", "completion": "w7"}, path.read_bytes()
    (expected,) = load([row | {"image": content}])
    for value in (content, base64.b64encode(content).decode(), str(path)):
        with pytest.raises(InputError, match="add --columns images=frame"):
            load([row | {"frame": value}])
        assert is_same(load([row | {"frame": value}], columns=["images=frame"])[0], expected)
    for value in (b"\x89 other bytes", "absent.png", "data:text/plain;base64,dzY=", "\0.png", LONG):
        assert not load([row | {"frame": value}])[0].images


def test_ignored_images_leave_the_text(load):
    rows = [{"messages": [user({"type": "image", "path": "absent.png"}, text("w6")), said("w7")]}]
    (expected,) = load([asking([])])
    assert is_same(load(rows, columns=["ignore=images"])[0], expected)


def test_a_question_with_a_tag_keeps_its_context(load):
    row = {"question": "<image>w6", "context": "w8", "answer": "w7", "image": WIDE}
    (expected,) = load([asking([WIDE], IMAGE, text("w6\n\nw8"))])
    assert load([row], "prompts")[0].prompt == expected.prompt
    assert is_same(load([row])[0], expected)


def test_a_column_that_names_images_is_not_passed_over(load, examples_of):
    row = {"prompt": "w6", "completion": "w7", "image_path": "a.PNG", "source": "b.png"}
    with pytest.raises(InputError, match="add --columns images=image_path"):
        load([row], "prompts")
    assert not load([row], columns=["ignore=image_path"])[0].images
    assert examples_of([row])  # for a model of text alone


def test_a_messages_image_key_is_not_passed_over(load):
    row = {"prompt": [{"role": "user", "content": "w6", "image": "a.png"}]}
    with pytest.raises(InputError, match="belong in a list, 'images'"):
        load([row], "prompts")
    assert not load([row], "prompts", columns=["ignore=image"])[0].images


def test_a_struct_of_nulls_is_no_image(load):
    (example,) = load(
        [{"prompt": "w6", "completion": "w7", "image": {"bytes": None, "path": None}}]
    )
    assert not example.images


def test_a_text_model_names_the_key_that_a_stored_run_must_ignore(examples_of):
    row = {"prompt": [{"role": "user", "content": "w6", "images": ["absent.png"]}]}
    with pytest.raises(InputError, match="ignore=images") as refusal:
        examples_of([row], "prompts")
    assert refusal.value.__cause__.key == "images"


def test_images_that_a_pair_or_a_label_would_misplace_are_refused(load):
    asked, plain = user({"type": "image", "image": WIDE}, text("w6")), user(text("w6"))
    pair = {"prompt": [asked], "chosen": [plain, said("w7")], "rejected": [plain, said("w8")]}
    with pytest.raises(InputError, match="repeats the prompt, but without its images"):
        load([pair], "pairs")
    later = {"prompt": [plain], "completion": [said("w7"), asked, said("w8")], "label": True}
    with pytest.raises(InputError, match="images after the prompt of a labelled response"):
        load([later], "labelled")


def test_each_kind_of_row_keeps_its_images(load):
    (expected,) = load([asking([WIDE])])
    asked, tagged = [user(IMAGE, text("w6"))], {"role": "user", "content": "<image>w6"}
    pair = {"chosen": [said("w7")], "rejected": [said("w8")], "images": [WIDE]}
    repeated = pair | {side: [tagged, *pair[side]] for side in ("chosen", "rejected")}
    for row, kind in itertools.product((pair | {"prompt": asked}, repeated), ("pairs", "labelled")):
        examples = load([row], kind)
        assert is_same(examples[0], expected) and examples[-1].images == expected.images
    assert is_same(load([repeated], "pairs", for_scoring=True)[0], expected)
    (prompt,) = load([asking([WIDE])], "prompts")
    assert (prompt.prompt, prompt.images) == (expected.prompt, expected.images)


def test_another_model_sees_a_prompt_in_its_own_way(folder_of, load, chat):
    (example,), (expected,) = (load([asking([WIDE])], "prompts", f) for f in ("qwen3_vl", "gemma3"))
    prompt, gemma, blind = (
        example.columns["prompt"],
        renderer_of(folder_of("gemma3")),
        Renderer(chat),
    )
    assert (gemma.prompt(prompt), gemma.images_in(example)) == (
        list(expected.prompt),
        expected.images,
    )
    assert blind.prompt(prompt) == blind.prompt([{"role": "user", "content": "w6"}])
    assert blind.images_in(example) == ()


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "llava"])
def test_text_that_spells_an_image_token_stays_text(load, family):
    spelt = "<|image_pad|> <|vision_start|> <start_of_image> <image_soft_token> <image>"
    rows = [asking([WIDE], IMAGE, text(spelt)), asking([], text(spelt)), asking([WIDE])]
    rows[0]["messages"][1] = said(spelt)
    first, second, plain = load(rows, family=family)
    assert first.images == plain.images and not second.images
    counts = [whole(example).count(PLACEHOLDER) for example in (first, second)]
    assert counts == [plain.images[0].tokens, 0]


def test_unusual_pictures_give_what_the_stock_loader_gives(tmp_path):
    exif, translucent = PIL.Image.Exif(), WIDE.convert("RGBA")
    exif[0x0112] = 6
    translucent.putalpha(WIDE.convert("L"))
    contents = [
        encoded(WIDE, "JPEG", exif=exif),
        encoded(WIDE.convert("CMYK"), "JPEG"),
        encoded(WIDE.convert("P"), "GIF", transparency=0),
        encoded(WIDE, "WEBP", exif=exif),
        *(encoded(image) for image in (translucent, WIDE.convert("L"), WIDE.convert("I;16"))),
    ]
    for content in contents:
        (path := tmp_path / "image").write_bytes(content)
        stock = load_image(str(path))
        for given in (path, content, PIL.Image.open(path)):
            ours = files.image_file(given, tmp_path).decoded()
            assert (ours.size, ours.tobytes()) == (stock.size, stock.tobytes())
    assert files.image_file(contents[0], tmp_path).size == (17, 30)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (asking(["absent.png"]), "absent.png'. No such file"),
        (asking(["."]), "not a file"),
        (asking(["cut.png"]), "cut.png'. It is damaged"),
        (asking(["rows.jsonl"]), "damaged, or in none of the formats"),
        (asking(["huge.png"]), "9000 × 9000 pixels"),
        (asking(["thin.png"]), "refuses an image of 300 × 1"),
        (asking(["data:image/png;base64,A"]), "not valid base64"),
        (asking(["https://127.0.0.1:9/a.png"]), "none is fetched"),
        (asking([7]), "must be a path"),
        (asking("[{[]: 1}]"), "in 'images'"),
        ({"text": "w6", "image": "a.png"}, "an image needs a prompt"),
        (asking(["a.png"] * 257), "The most is 256"),
        (asking([], IMAGE), "lists 0 images, but its messages have 1 place"),
        (asking(["a.png"], text("<image><image>")), "lists 1 image, but its messages have 2"),
        (asking(["a.png"]) | {"image": "a.png"}, "both hold images"),
        (asking(["a.png"]) | {"video": "a.mp4"}, "'video' holds media"),
        ({"prompt": "w6", "completion": [said([IMAGE])], "image": "a.png"}, "the assistant's"),
    ],
)
def test_a_bad_image_is_refused_with_its_row(load, tmp_path, row, cause):
    WIDE.save(tmp_path / "a.png")
    (tmp_path / "cut.png").write_bytes(encoded(WIDE)[:200])
    picture(300, 1).save(tmp_path / "thin.png")
    if "9000" in cause:
        PIL.Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    with pytest.raises(InputError, match=rf"rows.jsonl, row 2: .*{cause}"):
        load(write_rows(tmp_path / "rows.jsonl", [asking(["a.png"]), row]))


def test_a_model_that_cannot_take_an_image_is_refused(folder_of, examples_of, tmp_path):
    def read(renderer, row=asking([WIDE])):  # noqa: B008
        return load_sources([RowsInMemory([row])], "responses", renderer)

    with pytest.raises(InputError, match="row 1: the row has an image, but the model reads only"):
        examples_of([asking([WIDE])])
    copy(folder_of("qwen3_vl"), tmp_path, "*processor*")
    with pytest.raises(InputError, match="has no image processor"):
        read(renderer_of(str(tmp_path)))
    assert read(renderer_of(str(tmp_path)), asking([]))
    (tmp_path / "preprocessor_config.json").write_text('{"image_processor_type": "Unheard"}')
    with pytest.raises(InputError, match=r"not implemented for .* a qwen3_vl model"):
        read(renderer_of(str(tmp_path), 99))
    seeing = renderer_of.__wrapped__(folder_of("qwen3_vl"))
    for template in ("chatml", "{% for m in messages %}{{ m.content }}{% endfor %}"):
        with pytest.raises(InputError, match=r"the chat template .* image"):
            read(Renderer(seeing.tokenizer, chat_template=template, images=seeing.images))


def test_the_processors_own_template_is_used_for_images(folder_of, load, tmp_path):
    copy(folder_of("qwen3_vl"), tmp_path)
    template = (tmp_path / "chat_template.jinja").read_text()
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    edit_json(tmp_path / "tokenizer_config.json", chat_template=template.replace("image", "none"))
    rows = [asking([WIDE])]
    (example,) = load_sources([RowsInMemory(rows)], "responses", renderer_of(str(tmp_path)))
    assert whole(example) == whole(load(rows)[0])


@pytest.mark.parametrize(
    ("family", "tokens"), [("qwen3_5", 256), ("qwen3_vl_moe", 256), ("gemma3", 4), ("gemma4", 256)]
)
def test_without_processor_files_shapes_come_from_the_config(folder_of, tmp_path, family, tokens):
    copy(folder_of(family), tmp_path, "*processor*")
    rows, renderer = [asking([picture(64, 64)])], renderer_of(str(tmp_path), None, True)
    (example,) = load_sources([RowsInMemory(rows)], "responses", renderer)
    assert example.images[0].tokens == tokens


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
@pytest.mark.parametrize("most", [1, 9, 69])
def test_no_image_has_more_tokens_than_the_limit(load, family, most):
    sizes = (64, 64), (400, 3), (3, 400), (37, 90), (2, 2)
    for example in load([asking([picture(*size)]) for size in sizes], family=family, most=most):
        (image,) = example.images
        inputs, (rows, columns) = image.inputs(), image.grid
        assert 1 <= image.tokens == rows * columns == whole(example).count(PLACEHOLDER) <= most
        places = inputs.get("image_position_ids")
        patches = len(inputs["pixel_values"]) if places is None else (places[..., 0] >= 0).sum()
        assert patches == 4 * image.tokens


def test_the_limit_scales_as_the_stock_processors_own_does(folder_of, load):
    processor, row = stock_processor(folder_of("qwen3_vl")), asking([WIDE, TALL])
    processor.image_processor.size.longest_edge = 20 * 4**2
    (example,) = load([row], most=20)
    assert_as_stock(example, stock_inputs(None, row["messages"], row["images"], processor))
    assert [image.tokens for image in example.images] == [15, 6]
    with pytest.raises(InputError, match="takes 4 tokens for an image however small"):
        load([row], family="gemma3", most=3)


@pytest.mark.parametrize(("side", "words"), [("keep_start", [10, 11]), ("keep_end", [14, 15])])
def test_only_text_is_cut_from_a_prompt(load, caplog, side, words):
    parts = text("w10 w11 w12"), IMAGE, text("w13 w14 w15")
    rows = [asking([TALL], *parts), asking([WIDE], *parts)]
    full = load(rows, "prompts")[0]
    limit = len(full.prompt) - 4 - 3 * (side == "keep_end")  # which also cuts the turn's header
    with caplog.at_level(logging.WARNING):
        (cut,) = load(rows, "prompts", overlong=side, max_prompt_tokens=limit)
    prompt, image = list(cut.prompt), [46, *[PLACEHOLDER] * 6, 47]
    assert cut.images == full.images and len(prompt) == limit and prompt[-4:] == [1, 45, 5, 42]
    assert prompt[prompt.index(46) :][:8] == image
    assert [token for token in prompt if 10 <= token <= 15] == words
    assert "(row 2): its images do not fit" in caplog.text


def test_a_cut_response_loses_its_later_images_whole(load):
    row = rows_of_each_count()[-1]
    (full,) = load([row])
    limits = {"max_prompt_tokens": len(full.prompt), "overlong": "keep_start"}
    for room in range(2, len(full.responses[0].ids) + 1, 2):
        (cut,) = load([row], max_response_tokens=room, **limits)
        assert cut.images == full.images[: 1 + (9 in cut.responses[0].ids)]
        assert whole(cut).count(PLACEHOLDER) == sum(image.tokens for image in cut.images)


def test_caches_and_identities_follow_the_pixels(load, tmp_path, monkeypatch):
    for name, seed in (("a", 0), ("b", 1)):
        (tmp_path / name).mkdir()
        picture(8, 8, seed).save(tmp_path / name / "x.png")
        write_rows(tmp_path / name / "rows.jsonl", [asking(["x.png"])])
    first, second = (load(tmp_path / name / "rows.jsonl") for name in "ab")
    assert whole(first[0]) == whole(second[0]) and first[0].images != second[0].images
    assert first.fingerprint() != second.fingerprint()
    assert first.numbers("rank") != second.numbers("rank"), "so they may be held out apart"
    with monkeypatch.context() as patched:
        patched.setattr(caching, "write_store", None)
        assert load(tmp_path / "a" / "rows.jsonl")[0].images == first[0].images
    picture(8, 8, 1).save(tmp_path / "a" / "x.png", "BMP")
    assert load(tmp_path / "a" / "rows.jsonl").fingerprint() == second.fingerprint()
    with pytest.raises(InputError, match=r"x\.png has changed"):
        first[0].images[0].inputs()


def test_an_environment_gets_pil_images(load):
    (example,) = load([asking([encoded(WIDE)])], "prompts")
    given = with_columns(lambda prompt, images: (prompt, images), example.columns)()
    assert given == ([user(IMAGE | {"image": WIDE}, text("w6"))], [WIDE])


def test_a_dropped_row_returns_when_its_image_shrinks(load, tmp_path):
    WIDE.save(tmp_path / "x.png")
    source = write_rows(tmp_path / "rows.jsonl", [asking([]), asking(["x.png"])])
    assert len(load(source, "prompts", max_prompt_tokens=20)) == 1
    TALL.save(tmp_path / "x.png")
    assert len(load(source, "prompts", max_prompt_tokens=20)) == 2


def test_workers_give_the_same_examples(load, monkeypatch):
    rows = [asking([picture(8, 4 + seed, seed)]) for seed in range(6)]
    alone = load(rows, "prompts")
    monkeypatch.setattr(caching, "CHUNK_ROWS", 1)
    monkeypatch.setattr("snugfit.data.workers.worker_count", lambda: 2)
    assert load(rows, "prompts", max_prompt_tokens=99).fingerprint() == alone.fingerprint()


@pytest.mark.parametrize(("room", "held"), [(100, 4), (3, 3)])
def test_only_this_step_and_the_next_are_held_decoded(load, monkeypatch, room, held):
    loader = DataLoader(load([asking([picture(8, 8, seed)]) for seed in range(12)]), 2, seed=0)
    image_bytes = 4 * sum(one.numel() for one in loader.examples[0].images[0].inputs().values())
    monkeypatch.setattr(ahead, "MAX_BYTES", room * image_bytes)
    for step in (1, 2, 3):
        loader.of_step(step)
    order = [loader.examples[row] for step in range(1, 7) for row in loader.rows(step)]
    tensors = [weakref.ref(example.images[0].inputs()["pixel_values"]) for example in order]
    assert [place for place, alive in enumerate(tensors) if alive() is not None] == [
        *range(4, 4 + held)
    ]
