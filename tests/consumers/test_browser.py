"""The report in a real browser."""

import os
import shlex
import shutil

import pytest
from analysis.faults import PLANTED, demo, with_faults
from playwright.sync_api import expect, sync_playwright
from support import cli

from beam_envlog import open_episodes, write_episodes
from beam_envlog._analysis.statistics._register import KINDS

OFFLINE = ["--disable-quic", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    write_episodes(with_faults(), folder / "it's data")
    cli("stats", folder / "it's data", "--report", folder / "report.html")
    return folder / "report.html"


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium has no sandbox for root
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=OFFLINE, chromium_sandbox=not is_root
        )
        page, problems = browser.new_page(viewport={"width": 1280, "height": 800}), []
        for event in ("pageerror", "dialog", "console"):
            page.on(event, lambda problem: problems.append(problem))
        yield page
        assert problems == []


def test_faults_are_found_looked_at_and_dropped(page, report, tmp_path):
    page.goto(report.as_uri())
    rows = page.locator("#episodes tbody tr")
    expect(rows).to_have_count(40)
    for kind, name in PLANTED.items():
        page.get_by_role("button", name=f"{KINDS[kind]}: 1").click()
        expect(rows.get_by_role("button")).to_have_text([name])
        rows.get_by_role("checkbox").check()

    rows.get_by_role("button").click()
    frame, cursor = page.get_by_alt_text("A frame of observation/front"), page.locator(".cursor")
    before = frame.get_attribute("src")
    page.get_by_role("button", name="Play").click()
    expect(frame).not_to_have_attribute("src", before)
    page.get_by_role("button", name="Pause").click()
    page.get_by_label("Step", exact=True).fill("0")
    assert (frame.get_attribute("src"), frame.evaluate("image => image.decode().then(() => image.naturalWidth)")) == (
        before,
        64,
    )
    assert [each.get_attribute("d") for each in cursor.all()] == ["M0 0v100"] * 3

    with page.expect_download() as download:
        page.get_by_role("button", name="Download the list").click()
    download.value.save_as(tmp_path / download.value.suggested_filename)
    assert '\n"=' not in (tmp_path / "exclude.csv").read_text()
    page.get_by_role("button", name="Copy the command").click()
    command = shlex.split(page.evaluate("getSelection().toString()"))
    assert cli(*command[1:], cwd=tmp_path).stderr == ""
    kept = [episode.id for episode in open_episodes(tmp_path / "curated")]
    assert kept == [episode.id for episode in with_faults() if episode.id not in PLANTED.values()]


def test_by_keyboard_in_the_dark_on_a_phone(page, report):
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    page.goto(report.as_uri())
    page.get_by_role("searchbox").fill("demo/1")
    page.get_by_role("button", name="steps").press("Enter")
    page.keyboard.press("Enter")
    names = page.locator("#episodes td button")
    expect(names.first).to_have_text("demo/11")
    names.first.press("Enter")
    for key in ("Tab", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("#step")).to_have_text("2 / 399")
    for key in ("Escape", "Shift+Tab", "Space"):
        page.keyboard.press(key)
    expect(page.locator("#ticked")).to_have_text("1 ticked")
    assert page.evaluate("[document.documentElement.scrollWidth <= 360, getComputedStyle(document.body).color]") == [
        True,
        "rgb(255, 255, 255)",
    ]


@pytest.mark.parametrize(("count", "coverage"), [(1000, "All 1,000 are here"), (1100, "of 1,100 are here")])
def test_a_page_of_many_episodes_stays_small(count, coverage, page, tmp_path):
    write_episodes(map(demo, range(count)), tmp_path / "data")
    cli("stats", tmp_path / "data", "--report", tmp_path / "report.html")
    assert (tmp_path / "report.html").stat().st_size < 20e6
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.get_by_text(coverage)).to_be_visible()
    print(
        (tmp_path / "report.html").stat().st_size,
        page.evaluate("performance.getEntriesByType('navigation')[0].duration"),
        "ms",
    )
