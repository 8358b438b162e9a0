"""What a user sees of images: in `snugfit data`, in rewards, in the report and in an export."""

import base64
import io
import json
import re

import PIL.Image
import pytest

import snugfit
from snugfit.cli.main import main
from snugfit.errors import InputError
from snugfit.job.prepare import resolve_for_plan
from snugfit.run_dir.folder import RunFolder

from support.images import image_ids, image_tokenizer, picture, stock_inputs, write_processor
from support.jobs import job_options, train
from support.multimodal import whole_config, write_whole_model
from support.runs import config_of
from support.tiny import write_rows

ASKED = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "w6"}]}]
LIMITS = {"max_prompt_tokens": 40, "batch_size": 2, "steps": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_whole_model(folder, "gemma3", **image_ids("gemma3"))
    return write_processor(folder, "gemma3")


@pytest.fixture
def rows(tmp_path):
    for seed in (0, 1):
        picture(400, 200, seed).save(tmp_path / f"{seed}.png")
    rows = [{"prompt": ASKED, "completion": "w7", "image": f"{seed}.png"} for seed in (0, 1)]
    return write_rows(tmp_path / "rows.jsonl", rows)


def test_the_data_command_shows_each_images_tokens(model, rows, capsys):
    command = ["data", "sft", "--model", model, "--data", rows]
    assert main(command) == 0
    shown = capsys.readouterr().out
    assert "image 1, 4 tokens" in shown and "<image_soft_token>×4" in shown
    assert "A row's image tokens: median 4" in shown
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[0])["image_tokens"] == [4]


def test_rewards_get_the_images_and_the_report_shows_them(model, tmp_path):
    colours, seen = {"red": (255, 0, 0), "blue": (0, 0, 255)}, []
    red, blue = (PIL.Image.new("RGB", (400, 200), colour) for colour in colours.values())
    blue.save(path := str(tmp_path / "blue.png"))
    data = [{"prompt": ASKED, "images": [red]}, {"prompt": ASKED, "images": [path]}]

    def reward(prompts, images, **_):
        seen.extend(zip(prompts, images, strict=True))
        return list(range(len(prompts)))

    options = LIMITS | {"samples_per_prompt": 2, "log_samples": -1}
    result = train("grpo", model, tmp_path, data=data, reward=reward, **options)
    assert len(seen) == 4
    for (message,), (given,) in seen:
        assert given in (red, path)
        shown = {"type": "image", "image": blue if given == path else red}
        assert [part.keys() for part in message["content"]] == [shown.keys(), {"type", "text"}]
        assert message["content"][0]["image"].tobytes() == shown["image"].tobytes()

    found = re.findall(r'<img src="data:image/jpeg;base64,([^"]*)"', result.report.read_text())
    thumbnails = [PIL.Image.open(io.BytesIO(base64.b64decode(one))) for one in found]
    assert [one.size for one in thumbnails] == [(160, 80)] * 2
    pixels = sorted((one.getpixel((9, 9)) for one in thumbnails), reverse=True)
    assert pixels == [pytest.approx(colour, abs=4) for colour in colours.values()]

    samples = RunFolder(result.output).samples
    samples.write_text(samples.read_text().replace('"/9j/', r'"/9j/\" onload=\"'))
    assert main(["report", str(result.output)]) == 0
    assert "<img" not in result.report.read_text()


def test_an_export_processes_images_alike_and_a_resume_notices_other_pixels(model, rows, tmp_path):
    options = job_options("sft", model, tmp_path, data=rows, **LIMITS)
    exported = snugfit.train("sft", **options).output / "model"
    ours, stock = (stock_inputs(place, ASKED, [picture(9, 7)]) for place in (exported, model))
    assert ours.input_ids.equal(stock.input_ids) and ours.pixel_values.equal(stock.pixel_values)
    picture(400, 200, seed=2).save(tmp_path / "1.png")
    with pytest.raises(InputError, match="data"):
        snugfit.train("sft", **options | {"steps": 2})


def test_a_missing_image_stops_a_run_before_its_weights_load(model, rows, tmp_path, monkeypatch):
    monkeypatch.setattr("snugfit.training.trainer.Trainer.load", None)
    (tmp_path / "1.png").unlink()
    with pytest.raises(InputError, match=r"row 2: cannot read the image .*1\.png"):
        train("sft", model, tmp_path, data=rows, **LIMITS)


def test_a_plan_goes_by_the_largest_image_without_processor_files(tmp_path, rows):
    folder = tmp_path / "model"
    whole_config("qwen3_vl", **image_ids("qwen3_vl")).save_pretrained(folder)
    image_tokenizer("qwen3_vl").save_pretrained(folder)
    picture(40, 48).save(tmp_path / "0.png")
    picture(64, 64).save(tmp_path / "1.png")

    def planned(**options):
        limits = {"max_prompt_tokens": 400, "max_response_tokens": 8}
        config = config_of("sft", {"model": str(folder), "data": rows} | limits | options)
        return resolve_for_plan(config)[0].job.images

    assert (planned().largest, planned(max_image_tokens=100).largest) == (16 * 16, 100)
    assert planned(data=str(tmp_path / "absent.jsonl")) is None
