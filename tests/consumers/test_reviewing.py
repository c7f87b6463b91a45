"""Whatever is decided in the viewer, its command writes exactly what the page shows."""

import random
import shutil

import numpy as np
import pytest
from analysis.viewing import view
from browser import ROWS, expect_step, open_episode, page, row_of, run_command, tabs, visit  # noqa: F401
from playwright.sync_api import expect
from support import ROOT

from beam_envlog import Episode, open_episodes, write_episodes

pytestmark = pytest.mark.filterwarnings("ignore::beam_envlog.DataWarning")
TEXTS = ["wipe", "=1+1", 'say "hi", twice', "naïve; 007", "<b>x</b>", ""]
RECIPE = """
sources: [a/data, b/data]
steps:
  - label: labels.csv
  - where: metadata.task != 'rest'
  - every: 2
"""
JOBS = {
    "shared ids": ["a/data", "b/data"],
    "flags": [
        "a/data",
        "b/data",
        "--where",
        "metadata.task == 'pick'",
        "--dedupe",
        "--top",
        4,
        "--exclude-ids",
        "old.txt",
    ],
    "pieces": ["a/data", "--max-episode-steps", 4],
    "ids like those of pieces": ["takes"],
    "recipe": ["--recipe", "recipe.yaml"],
    "merge": ["--recipe", ROOT / "examples/merge/recipe.yaml"],
    "unlike": [ROOT / "examples/merge/raw/alice", ROOT / "examples/merge/raw/bob"],
}


def demo(seed, number):
    rows = np.random.default_rng([seed, number % 4]).normal(size=(6, 3))  # The last two repeat the first two.
    task = "rest" if number == 3 else "pick"
    return Episode.from_rollout(rows, rows[:, :2], np.abs(rows[:, 2]), id=f"demo/{number}", metadata={"task": task})


@pytest.fixture
def folder(tmp_path):
    for seed, name in enumerate("ab"):
        write_episodes((demo(seed, number) for number in range(6)), tmp_path / name / "data")
    write_episodes((demo(0, number).replace(id=f"take#{number}") for number in range(6)), tmp_path / "takes")
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    (tmp_path / "labels.csv").write_text(f"key,task\n{demo(0, 2).key},from the recipe\n")
    (tmp_path / "old.txt").write_text(demo(1, 2).key)
    return tmp_path


def shown_by(page):
    """By name: whether it is ticked, its steps, its task and its note, as the table has them."""
    page.keyboard.press("Escape"), page.keyboard.press("Escape")
    expect(page.locator("#episode")).to_be_hidden()
    return page.evaluate(f"""() => {{
      const headings = [...document.querySelectorAll("#episodes th")].map((cell) => cell.textContent);
      return Object.fromEntries([...document.querySelectorAll("{ROWS}")].map((row) => {{
        const text = (heading) => row.cells[headings.indexOf(heading)]?.textContent ?? "";
        return [text("episode"), [row.querySelector("input").checked, +text("steps"), text("task"), text("note")]];
      }}));
    }}""")


def written_to(folder):
    def task(episode):
        return episode.steps["task"][0] if "task" in episode.steps else episode.metadata["task"]

    return {
        own.id: [False, own.num_steps, task(own), (own.metadata or {}).get("note") or ""]
        for own in open_episodes(folder)
    }


def decide(page, rng, wanted, are_pieces):
    """Makes one mark, in one of the ways that there are, and notes what the page must then show."""
    name, action = rng.choice(sorted(wanted)), rng.choice(["box", "key", "task", "note", "task", "note"])
    siblings = [own for own in wanted if own.partition("#")[0] == name.partition("#")[0]] if are_pieces else [name]
    box = row_of(page, name).get_by_role("checkbox")
    expect(box).to_be_checked(checked=wanted[name]["ticked"])  # The other tab may just have changed it.
    if action in ("box", "key"):
        box.click() if action == "box" else (open_episode(page, name), page.keyboard.press("x"))
        change = {"ticked": not wanted[name]["ticked"]}
        expect(page.locator("#ticked")).to_contain_text(
            f"{sum(own['ticked'] for own in wanted.values()) + len(siblings) * (1 if change['ticked'] else -1)} ticked"
        )
    else:
        open_episode(page, name)
        field = page.get_by_role("textbox", name="Note" if action == "note" else "Corrected task")
        expect(field).to_have_value(wanted[name][action])
        field.fill(text := rng.choice(TEXTS))
        field.press("Enter")
        expect(page.get_by_text("Saving…")).to_have_count(0)
        change = {action: text}
    for own in siblings:
        wanted[own] |= change


@pytest.mark.parametrize("job", JOBS)
def test_random_marks_in_two_tabs_and_across_a_restart(job, tabs, folder):
    rng, pages, wanted = random.Random(job), [tabs.new_page(), tabs.new_page()], None
    for round_ in range(2):
        with view(*JOBS[job], "--workers", 1, cwd=folder) as address:
            first = [shown_by(visit(own, address)) for own in pages]
            if not round_:
                recorded, wanted = first[0], {name: {"ticked": False, "task": "", "note": ""} for name in first[0]}
            for _ in range(7):
                decide(rng.choice(pages), rng, wanted, job == "pieces")
            shown = {
                name: [own["ticked"], recorded[name][1], own["task"] or recorded[name][2], own["note"]]
                for name, own in wanted.items()
            }
            pages[0].wait_for_timeout(1500)
            assert [shown_by(own) for own in pages] == [shown, shown]
            expect(pages[0].locator("#problems")).not_to_contain_text("refused")
            written = written_to(run_command(pages[1], folder))
        assert written == {name: own for name, own in shown.items() if not own[0]}
    assert any(own["ticked"] or own["task"] for own in wanted.values())


def test_the_page_follows_the_file_and_leaves_the_users_own_lines(page, folder):
    own = "Our review, week 3\n\nepisode_id;ticked;;Grade\n;;checked by two of us;\ndemo/1;yes;loose cell;4\n"
    (ticks := folder / "ticks.csv").write_text(own)
    with view("a/data", "--ids", "ticks.csv", "--workers", 1, cwd=folder) as address:
        visit(page, address)
        expect(page.locator(ROWS)).to_have_count(1)
        page.get_by_role("button", name="All: 6").click()
        row_of(page, "demo/2").get_by_role("checkbox").check()
        expect(page.locator("#ticked")).to_have_text("2 ticked")
        assert all(
            text in ticks.read_text() for text in ("Our review, week 3\n\n", "checked by two", '"loose cell";"4"')
        )
        ticks.write_text(ticks.read_text() + "demo/0;x\ndemo/77;x\n")
        expect(row_of(page, "demo/0").get_by_role("checkbox")).to_be_checked()
        expect(page.locator("#problems")).to_contain_text("match no episode, such as 'demo/77'")
        ticks.write_text(ticks.read_text().replace("demo/77;x\n", ""))
        expect(page.locator("#problems")).to_be_empty()
        assert list(written_to(run_command(page, folder))) == ["demo/3", "demo/4", "demo/5"]


def test_marks_follow_a_moved_dataset_and_hit_no_other(page, folder):
    with view("a/data", "--workers", 1, cwd=folder) as address:
        row_of(visit(page, address), "demo/2").get_by_role("checkbox").check()
        expect(page.locator("#ticked")).to_have_text("1 ticked")
    shutil.copytree(folder / "a", folder / "moved")
    for source, ticked in (("b/data", []), ("moved/data", ["demo/2"])):
        with view(source, "--workers", 1, cwd=folder) as address:
            shown = shown_by(visit(page, address))
            assert [name for name, own in shown.items() if own[0]] == ticked
            assert written_to(run_command(page, folder)).keys() == shown.keys() - set(ticked)


def test_a_duplicates_link_opens_the_episode_of_its_own_source(page, folder):
    with view("a/data", "b/data", "--workers", 1, cwd=folder) as address:
        names = list(shown_by(visit(page, address)))
        open_episode(page, names[10])
        page.locator(".evidence").get_by_role("button", name="same steps").click()
        expect(page.get_by_role("heading", name=names[6], exact=True)).to_be_visible()


def test_typed_text_outlives_a_reload_and_the_server(page, folder):
    note = page.get_by_role("textbox", name="Note")
    with view("a/data", "--workers", 1, cwd=folder) as address:
        open_episode(visit(page, address), "demo/1")
        note.fill("just typed"), page.reload()
        expect(note).to_have_value("just typed")
        expect(page.locator("#ticked")).to_contain_text("1 with a task or a note")
    page.get_by_label("Tick demo/4", exact=True).click()
    note.fill("with the server stopped")
    expect(page.get_by_text("Not saved", exact=True)).to_be_in_viewport()
    expect(page.get_by_text("The change to demo/4, demo/1 was not saved.")).to_be_in_viewport()
    expect(note).to_have_value("with the server stopped")
    with view("a/data", "--workers", 1, cwd=folder) as address:
        expect(row_of(visit(page, address), "demo/1")).to_contain_text("with the server stopped")
        assert written_to(run_command(page, folder))["demo/1"][3] == "with the server stopped"


def test_no_key_hits_another_episode_than_the_one_in_hand(page, folder):
    with view("a/data", "--workers", 1, cwd=folder) as address:
        held = []
        visit(page, address).route("**/episodes/1", held.append)
        open_episode(page, "demo/1")
        page.get_by_role("searchbox").click()
        held[0].continue_()
        expect_step(page, 0)
        page.keyboard.type("x")
        expect(page.get_by_role("searchbox")).to_have_value("x")
        page.get_by_role("searchbox").fill("")
        row_of(page, "demo/4").get_by_role("button").focus()
        page.keyboard.press("x"), page.keyboard.press("j"), page.keyboard.press("x")
        expect(page.locator("#ticked")).to_have_text("2 ticked")
        assert [name for name, own in shown_by(page).items() if own[0]] == ["demo/2", "demo/4"]


def test_a_click_counts_while_an_earlier_tick_is_being_saved(page, folder):
    with view("a/data", "--workers", 1, cwd=folder) as address:
        held = []
        open_episode(visit(page, address), "demo/1")
        page.route("**/marks", held.append, times=1)
        with page.expect_request("**/marks"):
            page.keyboard.press("x")
        page.get_by_label("Tick to exclude").click()
        with page.expect_request("**/marks") as second:
            held[0].continue_()
        assert second.value.post_data_json["cells"] == {"ticked": ""}


def test_one_task_is_corrected_for_all_that_have_it(page, folder):
    with view("a/data", "--workers", 1, cwd=folder) as address:
        open_episode(visit(page, address), "demo/1")
        page.get_by_role("textbox", name="Corrected task").fill("pick the cup")
        expect(button := page.get_by_role("button", name="Also correct the other 4")).to_be_visible()
        page.keyboard.press("Tab")
        expect(page.get_by_role("textbox", name="Note")).to_be_focused()
        page.once("dialog", lambda dialog: dialog.accept())
        button.click()
        page.get_by_role("button", name="Corrected: 5").click()
        expect(page.locator(ROWS)).to_have_count(5)
        tasks = [own[2] for own in written_to(run_command(page, folder)).values()]
    assert tasks == ["rest" if number == 3 else "pick the cup" for number in range(6)]


def test_a_note_that_the_data_has_is_shown_and_found(page, folder):
    write_episodes([demo(0, 0), demo(0, 1).replace(metadata={"note": "loose cable"})], folder / "noted")
    with view("noted", "--workers", 1, cwd=folder) as address:
        visit(page, address).get_by_role("searchbox").fill("cable")
        expect(page.locator(ROWS)).to_have_count(1)
        expect(page.get_by_text("It writes all episodes that are not ticked")).to_be_visible()
        open_episode(page, "demo/1")
        expect(page.get_by_role("textbox", name="Note")).to_have_attribute("placeholder", "loose cable")
