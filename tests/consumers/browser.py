"""A real Chromium that reaches nothing but loopback, and fails a test on any error in a page."""

import os
import shlex
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support import cli

OFFLINE = [
    "--disable-quic",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
ROWS = "#episodes tbody tr:not(.spacer)"
expect.set_options(timeout=30_000)


@pytest.fixture
def tabs():
    with sync_playwright() as playwright:
        is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium has no sandbox for root
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=OFFLINE, chromium_sandbox=not is_root
        )
        context, problems = browser.new_context(viewport={"width": 1280, "height": 800}), []
        # Chromium would advise this in the console, once a test reads pixels back.
        context.add_init_script(
            "const own = HTMLCanvasElement.prototype.getContext;"
            "HTMLCanvasElement.prototype.getContext = function () {"
            "  return own.call(this, '2d', {willReadFrequently: true}) }"
        )
        context.on("weberror", lambda problem: problems.append(problem.error))
        # A page goes on asking a server that a test has stopped.
        context.on("console", lambda said: "Failed to load resource" in said.text or problems.append(said.text))
        yield context
        assert problems == []


@pytest.fixture
def page(tabs):
    return tabs.new_page()


def visit(page, address):
    """Waits until every episode has been looked at."""
    page.goto(address)
    expect(page.locator("#statistics h2").first).to_be_attached(timeout=120_000)
    return page


def row_of(page, name):
    return page.locator(ROWS).filter(has=page.get_by_role("button", name=name, exact=True))


def open_episode(page, name):
    row_of(page, name).get_by_role("button").click()
    expect(page.get_by_role("heading", name=name, exact=True)).to_be_visible()


def expect_step(page, step):
    expect(page.locator("#position")).not_to_be_empty()
    expect(page.get_by_label("Go to step")).to_have_value(str(step))


def run_command(page, cwd):
    """Gives the folder that it wrote."""
    expect(page.locator("#command")).to_contain_text("beam-envlog convert")
    words = shlex.split(page.locator("#command").text_content())
    cli(*words[1:], cwd=cwd)
    return cwd / words[words.index("-o") + 1]
