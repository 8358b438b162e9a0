"""The report, as a real browser shows it."""

import json
import shutil
from statistics import fmean

import pytest

from snugfit.cli.main import main
from snugfit.planner.units import format_size
from snugfit.reporting.report import chart

from support.agents import add, call_of, episode_options, write_speaker
from support.commands import Command
from support.jobs import job_options, train
from support.runs import read_lines

BROWSER = next(filter(None, map(shutil.which, ("chromium", "google-chrome", "chrome"))), None)
HOSTILE = '</pre><script>document.title="taken"</script><img src="x.png"> & \x1b[2J'


@pytest.fixture(scope="module")
def browser():
    if BROWSER is None:
        pytest.skip("needs Chromium or Chrome on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def show(browser):
    """Opens a page, and then checks that it asked for nothing else and raised no complaint."""
    page, requests, complaints = browser.new_page(offline=True), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))

    def opened(path):
        page.goto(path.as_uri())
        return page

    yield opened
    page.close()
    assert all(url.endswith("/report.html") for url in requests)
    assert complaints == []


def rows(page, section):
    cells = [row.locator("td").all_inner_texts() for row in page.locator(f"#{section} tr").all()]
    return {row[0]: row[1:3] for row in cells if row}


def test_training_leaves_a_report_that_shows_what_its_logs_hold(show, tiny, tmp_path):
    result = train("rloo", tiny(), tmp_path, steps=4, eval_fraction=0.3, eval_every=2)
    page, metrics = show(result.report), result.metrics
    assert "Finished after 4 steps" in page.inner_text("body")

    for name, title in (("reward", "Reward"), ("loss", "Loss"), ("kl", "KL")):
        dots = page.locator(f"svg[aria-label^='{title}'] g.first circle")
        values = [line[name] for line in metrics]
        assert dots.all_text_contents() == [f"step {i}: {v:.4g}" for i, v in enumerate(values, 1)]
        heights = [-dot.bounding_box()["y"] for dot in dots.all()]
        assert heights.index(max(heights)) == values.index(max(values))
    assert page.locator("svg[aria-label^='Reward'] g.second circle").count() == 3

    plan, peaks = (json.loads((result.output / f).read_text()) for f in ("plan.json", "peaks.json"))
    assert rows(page, "memory") == {
        phase: [format_size(sum(parts.values())), format_size(peaks[phase])]
        for phase, parts in plan["phases"].items()
    }
    times = rows(page, "time")
    assert list(times) == ["generate", "reward", "score", "update", "optimizer", "other"]
    assert times["update"][1] == f"{fmean(line['seconds/update'] for line in metrics[1:]):.2f} s"

    last = [s for s in read_lines(result.output / "samples.jsonl") if s["step"] == 4]
    shown = page.locator("#samples details[open]")
    assert shown.locator(".completion").all_text_contents() == [s["completion"] for s in last]
    assert shown.locator(".prompt").all_text_contents() == [last[0]["prompt"]]

    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 380


def test_it_sets_before_against_after_and_marks_an_episodes_given_text(show, tmp_path):
    model = write_speaker(tmp_path / "model", call_of("add", a=1, b=2), "I give up.")
    options = episode_options(tools=add, max_turns=3, samples_per_prompt=4, lr=0.003, steps=3)
    options |= {"eval_data": options["data"], "eval_every": 1, "keep_best": "reward"}
    options["reward"] = lambda completions: [float(len(each) > 1) for each in completions]
    result = train("grpo", model, tmp_path, eval_samples=3, **options)
    page, (first, *_, last) = show(result.report), result.metrics

    cells = page.locator("#comparison tr", has_text="pass@3").locator("td").all_inner_texts()
    before, after = first["initial_eval_pass@3"], last["eval_pass@3"]
    assert [cells[1], *cells[-2:]] == [f"{before:.3g}", f"{after:.3g}", f"{after - before:+.3g}"]
    assert page.locator("#comparison article").count() == 1  # both rows have one prompt

    samples = [s for s in read_lines(result.output / "samples.jsonl") if s["step"] == 3]
    results = [m for sample in samples for m in sample["messages"] if m["role"] == "tool"]
    shown = page.locator("#samples details[open]")
    assert results and shown.locator(".given pre").all_text_contents() == ["3"] * len(results)
    assert '→ add({"a": 1, "b": 2})' in shown.locator(".completion").all_text_contents()


def test_text_of_users_and_models_stays_text(show, tiny, tmp_path):
    run = train("grpo", tiny(), tmp_path, steps=1).output.rename(tmp_path / "<b>run")
    (sample, *_), (line,) = (read_lines(run / f"{log}.jsonl") for log in ("samples", "metrics"))
    prompts = (HOSTILE, [{"role": HOSTILE, "content": HOSTILE}])
    samples = (sample | {"prompt": prompt, "completion": HOSTILE} for prompt in prompts)
    (run / "samples.jsonl").write_text("".join(json.dumps(each) + "\n" for each in samples))
    (run / "metrics.jsonl").write_text(json.dumps(line | {HOSTILE: 1}) + "\n")
    assert main(["report", str(run)]) == 0

    page = show(run / "report.html")
    assert page.title() == "<b>run · snugfit"
    assert page.locator("figcaption", has_text="taken").count() == 1
    assert page.locator("script, img, b").count() == 0
    assert page.locator("pre").all_text_contents() == [HOSTILE.replace("\x1b", "\\x1b")] * 4


def test_a_live_run_has_a_report_and_goes_on(show, tiny, tmp_path):
    options, run = job_options("sft", tiny(), tmp_path, steps=10**6), tmp_path / "run"

    def steps():
        log = run / "metrics.jsonl"
        return log.read_text().count("\n") if log.exists() else 0

    with Command.train("sft", options, tmp_path / "log") as command:
        command.wait_for(lambda: steps() > 2)
        assert main(["report", str(run)]) == 0
        then = steps()
        command.wait_for(lambda: steps() > then)
    page = show(run / "report.html")
    assert "Not finished" in page.inner_text("body")
    assert 2 < page.locator("svg[aria-label^='Loss'] circle").count() <= then


def test_a_run_with_no_whole_step_has_a_report_and_other_folders_have_none(tiny, tmp_path, capsys):
    run = train("sft", tiny(), tmp_path, steps=1).output
    (run / "report.html").unlink()
    assert train("sft", tiny(), tmp_path, steps=1).report.exists()

    (run / "metrics.jsonl").write_text('{"step": 1, "lo')
    (run / "peaks.json").unlink()
    assert main(["report", str(run)]) == 0
    assert "0 steps" in (run / "report.html").read_text()

    (run / "plan.json").write_text("{")
    for folder, message in ((run, "is damaged"), (tmp_path, "is not a run folder")):
        assert main(["report", str(folder)]) == 2
        assert message in capsys.readouterr().err


def test_a_long_curve_is_thinned_and_keeps_its_extremes():
    values = [9.0 if step == 54_321 else 1.0 for step in range(1, 100_001)]
    made = chart("Loss", {"training": list(enumerate(values, 1))})
    points = made.lines["training"]
    assert list(made.y_ticks) == ["0", "2", "4", "6", "8", "10"]
    assert len(points) == 200
    assert [p.label for p in points if p.y_of_most == 10] == ["steps 54001 to 54500: 1.016"]


@pytest.mark.parametrize("values", [[0.0], [3.0, 3.0], [-1e-9, 1e-9], [1e30, -5.0]], ids=str)
def test_any_curve_lies_inside_its_plot(values):
    points = chart("Loss", {"training": list(enumerate(values, 1))}).lines["training"]
    assert all(0 <= place <= 100 for point in points for place in (point.x, point.y))
