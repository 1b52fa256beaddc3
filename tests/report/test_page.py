"""The page, in a real browser."""

import pickle
import shutil

import pytest

from paceline import api
from paceline.diagnose.findings import Bars, Diagnosis, Recording
from paceline.report.page import write_page
from tests.support import recordings
from tests.support.examples import write_chats
from tests.support.training import train

HOSTILE = '</script><img src=x onerror="window.ran=1"><a href="x">$x$ {{ 7 * 7 }}</a>'


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on the PATH")
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def show(browser):
    """It opens a page offline, which must draw every chart, ask for nothing and log nothing."""
    page, complaints = browser.new_page(offline=True), []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.on("request", lambda x: x.url.startswith(("file:", "data:")) or complaints.append(x.url))

    def opened(path):
        page.goto(path.as_uri())
        for chart in page.locator(".chart").all():
            chart.locator(".trace path, .hm image").first.wait_for(state="attached", timeout=20_000)
        assert not complaints
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        return page

    yield opened
    page.close()


@pytest.mark.slow
def test_a_runs_own_report_has_findings_first_and_then_its_charts(show, tiny, tmp_path):
    run = train(
        tiny(),
        write_chats(tmp_path / "chats.jsonl"),
        tmp_path / "run",
        training__steps=4,
        checkpoint__every=2,
    )
    page = show(run.report_file)
    assert page.locator("h2").all_inner_texts() == ["Findings", "Evidence"]
    cards = page.locator(".card h3").all_inner_texts()
    assert cards[:3] == ["Loss", "Throughput", "Where the time went"] and "Memory" in cards
    loss, marks = page.evaluate("document.querySelector('.chart').data")
    assert loss["y"] == pytest.approx([each["loss"] for each in run.metrics()])
    assert (marks["name"], marks["x"]) == ("checkpoint saved", [2, 4])


@pytest.mark.slow
def test_every_kind_of_recording_is_drawn_and_its_names_stay_text(show, tmp_path):
    recordings.write_gpu_job(tmp_path / "job", name=HOSTILE)
    recordings.write_operations(tmp_path / "<b>table", lambda *each: 1 + each[2])
    recordings.write_dumps(tmp_path, [[recordings.collective(1, "started", name=HOSTILE)], []])
    (tmp_path / "snapshot").write_bytes(pickle.dumps(recordings.snapshot()))
    (tmp_path / "log").write_text(recordings.megatron_log([1.0] * 5000))
    diagnosis = api.diagnose(tmp_path, html=tmp_path / "page.html")
    page = show(tmp_path / "page.html")
    assert page.locator(".findings h3").all_inner_texts() == [x.title for x in diagnosis.findings]
    assert page.locator("section").count() == 5 and HOSTILE[:60] in page.inner_text("main")
    assert page.locator("main img, main a").count() == 0 and page.evaluate("window.ran") is None


@pytest.mark.slow
def test_a_label_in_a_chart_stays_text(show, tmp_path):
    recording = Recording("run", "x", panels=[Bars("Bars", "s", [HOSTILE], {HOSTILE: [1]})])
    write_page(Diagnosis([recording], []), tmp_path / "page.html")
    page = show(tmp_path / "page.html")
    assert (
        page.locator(".legendtext").text_content() == HOSTILE and not page.locator("main a").count()
    )


@pytest.mark.slow
def test_a_plans_page_has_its_layouts_and_roofline(show, tmp_path):
    job = {
        "model.name": "llama3-70b",
        "parallel.cluster": "64xh100",
        "parallel.layout": "fsdp=4,tp=4,pp=4",
    }
    report = api.plan(api.load_settings(None, job), html=tmp_path / "plan.html")
    page = show(tmp_path / "plan.html")
    assert page.locator("tbody tr").count() == len(report.plans)
    roof, *points = page.evaluate("document.querySelectorAll('.chart')[2].data")
    assert max(roof["y"]) == pytest.approx(989, rel=0.01)
    assert len(points) >= 5 and all(100 < each["y"][0] < 989 for each in points)
    assert page.locator(".card h3").last.inner_text() == "The pipeline"
