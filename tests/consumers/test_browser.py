"""The report and `view`, in a real browser."""

import re
import shlex

import numpy as np
import pytest
from analysis import teleoperated
from analysis.faults import PLANTED, demo, with_faults
from analysis.viewing import view
from browser import ROWS, expect_step, open_episode, page, row_of, run_command, tabs, visit  # noqa: F401
from playwright.sync_api import expect
from support import cli

from beam_envlog import Episode, open_episodes, write_episodes
from beam_envlog._analysis.statistics._register import KINDS


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    write_episodes(with_faults(), folder / "it's data")
    cli("stats", folder / "it's data", "--report", folder / "report.html")
    return folder / "report.html"


def test_faults_are_found_looked_at_and_dropped(page, report, tmp_path):
    page.goto(report.as_uri())
    rows = page.locator(ROWS)
    expect(rows).to_have_count(40)
    for kind, name in PLANTED.items():
        page.get_by_role("button", name=f"{KINDS[kind]}: 1").click()
        expect(rows.get_by_role("button")).to_have_text([name])
        rows.get_by_role("checkbox").check()

    rows.get_by_role("button").click()
    frame = page.get_by_label("A frame of observation/front")
    expect(page.get_by_text("observation/front, the frame of step 0")).to_be_visible()
    before = frame.evaluate("canvas => canvas.toDataURL()")
    page.get_by_role("button", name="Play").click()
    expect(page.get_by_text("observation/front, the frame of step 0")).to_be_hidden()
    page.get_by_role("button", name="Pause").click()
    assert frame.evaluate("canvas => canvas.toDataURL()") != before
    page.get_by_label("Step", exact=True).fill("0")
    expect(page.get_by_text("observation/front, the frame of step 0")).to_be_visible()
    assert frame.evaluate("canvas => [canvas.toDataURL(), canvas.width]") == [before, 64]
    assert {each.get_attribute("style") for each in page.locator(".cursor").all()} == {"left: 0%;"}

    page.reload()
    page.goto("about:blank"), page.go_back(), page.get_by_role("button", name="Table").click()
    page.get_by_role("button", name="return", exact=True).click()
    ticked = rows.filter(has=page.get_by_role("checkbox", checked=True)).get_by_role("button")
    assert sorted(ticked.all_text_contents()) == sorted(PLANTED.values())

    with page.expect_download() as download:
        page.get_by_role("button", name="Download the list").click()
    download.value.save_as(tmp_path / download.value.suggested_filename)
    assert '\n"=' not in (tmp_path / "report-ticks.csv").read_text()
    page.get_by_role("button", name="Copy the command").click()
    command = shlex.split(page.evaluate("getSelection().toString()"))
    assert cli(*command[1:], cwd=tmp_path).stderr == ""
    kept = [episode.id for episode in open_episodes(tmp_path / "curated")]
    assert kept == [episode.id for episode in with_faults() if episode.id not in PLANTED.values()]


def swipe_up(page, box):
    session = page.context.new_cdp_session(page)
    x, y = box["x"] + box["width"] * 0.7, box["y"] + box["height"] / 2
    for kind, distance in (("touchStart", 0), ("touchMove", 20), ("touchMove", 40), ("touchMove", 60)):
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y - distance}]})
        page.wait_for_timeout(100)
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def test_by_keyboard_and_by_finger_in_the_dark_on_a_phone(page, report):
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    page.goto(report.as_uri())
    names = page.locator("#episodes td button")
    page.get_by_role("searchbox").fill("demo/2")
    expect(names).to_have_text(["demo/2"])
    page.get_by_role("searchbox").fill("")
    page.get_by_label("Sort by").select_option(label="steps ↓")
    expect(names.first).to_have_text("demo/11")
    names.first.press("Enter")
    expect_step(page, 0)
    for key in ("ArrowRight", "ArrowRight", "x"):
        page.keyboard.press(key)
    expect_step(page, 2)
    page.locator(".chart").first.evaluate("plot => plot.scrollIntoView({block: 'center'})")
    for touched in (page.locator(".chart").first, page.get_by_role("slider")):
        before = page.locator("#episode").evaluate("episode => episode.scrollTop")
        swipe_up(page, touched.bounding_box())
        assert page.locator("#episode").evaluate("episode => episode.scrollTop") > before
        expect_step(page, 2)
    is_cut = "[...document.querySelectorAll('html, .legend span, h3')].some((own) => own.scrollWidth > own.clientWidth)"
    assert not page.evaluate(is_cut)
    page.keyboard.press("Escape")
    expect(page.locator("#ticked")).to_have_text("1 ticked")
    assert page.evaluate("getComputedStyle(document.body).color") == "rgb(229, 233, 240)"


def test_reviewing_is_quick(page, report):
    page.goto(report.as_uri())
    page.locator("#list").evaluate("list => list.scrollTop = 400")
    page.get_by_role("button", name="roughness", exact=True).click()
    assert page.locator("#list").evaluate("list => [list.scrollTop, list.scrollWidth - list.clientWidth]") == [0, 0]
    page.get_by_role("button", name="Scatter").click()
    for axis in ("Across", "Upwards"):
        page.get_by_label(axis).select_option("steps")
    area = page.locator("#scatter .u-over").bounding_box()
    page.mouse.click(area["x"] + area["width"] * 1.06 / 1.12, area["y"] + area["height"] * 0.06 / 1.12)
    expect(page.get_by_role("heading", name="demo/11")).to_be_visible()

    page.get_by_label("Go to step").fill("200")
    cursor, area = page.locator(".cursor").first, page.locator(".plot .u-over").first.bounding_box()
    expect(page).to_have_url(re.compile("#episode=demo/11&step=200$"))
    page.mouse.move(area["x"] + area["width"] * 0.45, area["y"] + 20), page.mouse.down()
    page.mouse.move(area["x"] + area["width"] * 0.95, area["y"] + 20, steps=4), page.mouse.up()
    assert float(cursor.evaluate("own => own.style.left")[:-1]) == pytest.approx(10, abs=2)
    page.mouse.click(area["x"] + area["width"] / 2, area["y"] + 20)
    expect(page.get_by_label("Step", exact=True)).to_have_value(re.compile("2(7[6-9]|8[0-2])"))
    page.get_by_label("Go to step").fill("30")
    expect(page).to_have_url(re.compile("step=30$"))

    page.get_by_role("button", name="Next").click()
    expect(page).not_to_have_url(re.compile("demo/11"))
    page.go_back(), page.reload()
    expect(page.get_by_role("heading", name="demo/11")).to_be_visible()
    expect_step(page, 30)
    page.get_by_label("Speed").select_option("8")
    page.get_by_label("Tick to exclude").focus(), page.keyboard.press("Space")
    expect_step(page, 399)
    expect(page.locator("#ticked")).to_have_text("0 ticked")


def test_data_is_shown_as_it_is(page, tmp_path):
    def episode(number):
        joints, tasks = np.random.default_rng(number).normal(size=(2, 6, 9)), ["open"] * 2 + ["pick"] * 2 + ["open"] * 2
        steps = {
            "observation": {"state": joints[0]},
            "action": joints[1],
            "reward": np.full(6, (1000 + number / 100) / 6),
        }
        return Episode(
            steps | {"task": np.array([f"{own} {'.' * 200} end{number}" for own in tasks], object)}, id=f"e/{number}"
        )

    write_episodes(map(episode, range(1, 4)), tmp_path / "data")
    cli("stats", tmp_path / "data", "--report", tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator(ROWS)).to_contain_text(["1000.01", "1000.02", "1000.03"])
    page.get_by_role("searchbox").fill("end2"), page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="e/2")).to_be_visible()
    for step, task in ((3, "pick"), (4, "open")):
        page.get_by_label("Go to step").fill(str(step))
        expect(page.locator(".texts dd span")).to_have_text(re.compile(f"^{task} "))
    expect(page.locator(".plot", has_text="action[8]").locator(".legend span")).to_contain_text(
        ["action", "observation/state"]
    )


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


# It reads, in one moment, the step that each camera's frame shows and the step and the values that the page names.
SHOWN = """() => ({
  frames: [...document.querySelectorAll("figure canvas")].map((canvas) => [0, 1].map((half) => {
    const [width, y] = [canvas.width, (canvas.height * (2 * half + 1)) / 4];
    const line = canvas.getContext("2d", { willReadFrequently: true }).getImageData(0, y, width, 1).data;
    return [0, 1, 2, 3, 4, 5, 6, 7].reduce((sum, bit) => 2 * sum + (line[(4 * width * (2 * bit + 1)) / 16] > 125), 0);
  })),
  step: +document.getElementById("step").value,
  values: [...document.querySelector(".legend").children].map((span) => span.textContent.split(": ")[1]),
  cursor: parseFloat(document.querySelector(".cursor").style.left),
  time: performance.now(),
})"""
WATCH = f"""() => {{
  window.seen = [];
  const position = document.getElementById("position");
  new MutationObserver(() => seen.push(({SHOWN})())).observe(position, {{ childList: true }});
}}"""


def assert_of_one_step(shown, number):
    step, steps = shown["step"], teleoperated.episode(number).steps
    assert shown["frames"] == [[step, number]] * 2
    assert list(map(np.float32, shown["values"])) == [steps["action"][step, 0], steps["observation"]["state"][step, 0]]
    assert shown["cursor"] == pytest.approx(100 * step / 89, abs=0.01)


@pytest.mark.filterwarnings("ignore")
def test_view_from_the_first_look_to_the_curated_dataset(page, tmp_path):
    source = teleoperated.write(tmp_path / "arm", size=(480, 640))
    rows = page.locator(ROWS)
    with view(source, "--ticks", "ticks.csv", cwd=tmp_path) as address:
        visit(page, address)
        for kind, (number, field, dimension, step) in teleoperated.PLANTED.items():
            page.get_by_role("button", name=f"{KINDS[kind]}: 1").click()
            expect(rows.get_by_role("button")).to_have_text([f"arm/{number}"])
            held = []
            page.route(f"**/episodes/{number}", held.append, times=1)  # It comes after the click on its evidence.
            rows.get_by_role("button").click()
            page.locator(".evidence").get_by_role("button", name=KINDS[kind]).click()
            held[0].continue_()
            expect_step(page, step)
            is_joint = kind not in ("time_gap", "frozen_camera")
            expect(page.locator(".pointed")).to_contain_text(teleoperated.JOINTS[dimension] if is_joint else field)
            page.keyboard.press("x")
            expect(rows.get_by_role("checkbox")).to_be_checked()
        expect(page.locator(".pointed")).to_contain_text("action: Infinity")
        page.get_by_role("button", name=f"{KINDS[kind]}: 1").click()

        page.keyboard.press("j")
        expect(page.get_by_role("heading", name="arm/8")).to_be_visible()
        expect_step(page, 0)
        expect(page.locator(".cursor").first).to_be_visible()
        page.evaluate(WATCH)
        page.keyboard.press("Space")
        expect_step(page, 89)
        seen = page.evaluate("seen.splice(0)")
        assert [own["step"] for own in seen] == list(range(90))
        print(f"It played {89_000 / (seen[-1]['time'] - seen[0]['time']):.1f} frames a second.")
        assert seen[-1]["time"] - seen[0]["time"] > 2900
        page.keyboard.press("Space")
        for step in (70, 5, 44):  # It goes on playing from each of these.
            page.get_by_label("Step", exact=True).fill(str(step))
            page.wait_for_function(
                f"() => seen.some((own, n) => own.step == {step} && seen[n + 1]?.step == {step + 1})"
            )
        page.keyboard.press("ArrowLeft")
        for shown in (*seen, *page.evaluate("seen"), page.evaluate(SHOWN)):
            assert_of_one_step(shown, 8)
        page.get_by_label("Enlarge observation/images/front").click()
        assert page.locator("figure canvas").first.bounding_box()["width"] > 640

        page.get_by_label("Corrected task").fill("stack the bowls")
        page.get_by_role("button", name="Previous").click()
        expect(page.get_by_role("heading", name="arm/7")).to_be_visible()
        expect(page.get_by_label("Enlarge observation/images/front")).to_have_attribute("aria-pressed", "true")
        expect(page.get_by_role("button", name="Play")).to_be_in_viewport(ratio=1)
        page.get_by_label("Tick to exclude").uncheck()
        page.get_by_role("textbox", name="Note").fill("only one value")
        expect(page.locator("#ticked")).to_have_text("4 ticked, 2 with a task or a note")
    with view(source, "--ticks", "ticks.csv", cwd=tmp_path) as address:
        page.goto(address)
        expect(page.locator("#ticked")).to_have_text("4 ticked, 2 with a task or a note")
        page.get_by_role("searchbox").fill("arm/8"), page.keyboard.press("Enter")
        expect(page.get_by_label("Corrected task")).to_have_value("stack the bowls")
        page.get_by_role("searchbox").fill("arm/80")
        expect(page.get_by_text("No episode matches “arm/80”.")).to_be_visible(timeout=120_000)
        expect(page.locator("#command")).to_contain_text("--ticks")
        command = shlex.split(page.locator("#command").text_content())
    assert cli(*command[1:], cwd=tmp_path).stderr == ""
    kept = {e.id: (e.steps["task"][0], e.metadata.get("note")) for e in open_episodes(tmp_path / "curated")}
    cups = dict.fromkeys(("arm/0", "arm/2", "arm/5"), ("stack the cups", None))
    assert kept == cups | {"arm/7": ("stack the cups", "only one value"), "arm/8": ("stack the bowls", None)}


def test_a_report_says_what_it_leaves_out(page, tmp_path):
    def long(number):
        steps = np.arange(30_000)
        seen = {"time": 1.7e9 + steps / 30, "wide": np.zeros((30_000, 20), np.float32)}
        seen["camera"] = np.broadcast_to(steps[:, None, None, None], (30_000, 8, 8, 3)).astype(np.uint8)
        reward = np.where(steps == 12_345, np.nan if number == 1 else number, 0)
        return Episode.from_rollout(seen, steps % 7.0, reward, id=f"long/{number}", fps=90)

    write_episodes(map(long, range(12)), tmp_path / "data")
    cli("stats", tmp_path / "data", "--every", 3, "--report", tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    names = page.locator("#episodes td button")
    for first in ("long/0", "long/11"):
        page.get_by_role("button", name="return", exact=True).click()
        assert [names.first.text_content(), names.last.text_content()] == [first, "long/1"]
    names.first.click()
    expect(page.locator(".notice")).to_contain_text(
        re.compile(r"only 120 of the 10,000 frames.*beam-envlog view \S+ --every 3")
    )
    expect(page.get_by_label("Speed")).to_have_attribute("title", "30 steps a second")
    plot = page.locator(".plot").filter
    for step, reward in {4115: "11", 4118: "left out"}.items():
        page.get_by_label("Step", exact=True).fill(str(step))
        expect(plot(has_text="reward").locator(".legend")).to_have_text(reward)
    expect(page.locator("figcaption")).to_contain_text(re.compile(r"the frame of step 4(0\d\d|11[0-7])"))
    expect(plot(has_text="observation/time").first).to_contain_text("1700000000 to 1700000999.9")
    expect(plot(has_text="observation/wide")).to_have_count(5)
    expect(page.get_by_text("Metadata", exact=True)).to_have_count(0)
