import os
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from toprank.client import Client, Score, ToprankError

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def open_console(page, guest_server, admin):
    def open_console(route=None):
        page.goto(f"{guest_server.url}/#key={guest_server.key}")
        expect(page.get_by_role("heading", level=1)).to_be_visible()
        if route:
            page.goto(f"{guest_server.url}/#/{route}")

    return open_console


def locate_button(parent, name):
    return parent.get_by_role("button", name=name, exact=True)


def locate_card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def locate_player_names(page, title="Ranking"):
    return locate_card(page, title).locator("tbody bdi")


def test_signs_in_and_out_from_the_keyboard(page, guest_server, admin, expected_errors):
    expected_errors.append("status of 401")
    page.goto(guest_server.url)
    expect(page.get_by_label("Key")).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_contain_text("not known")
    page.get_by_label("Key").fill(guest_server.key)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("Send your first score")
    locate_button(page, "Sign out").press("Enter")
    page.reload()
    expect(page.get_by_role("heading", level=1)).to_have_text("Sign in")


def test_setup_commands_create_board_and_submit_score(page, open_console, guest_server):
    open_console()
    assert guest_server.key not in page.url + page.content()
    for command in page.locator("pre").all_inner_texts()[1:]:
        environment = {"PATH": os.environ["PATH"], "TOPRANK_KEY": guest_server.key}
        subprocess.run(command, shell=True, check=True, capture_output=True, env=environment)
    expect(locate_player_names(page)).to_have_text(["ana"])


def test_creates_edits_and_deletes_a_board(page, open_console, admin, expected_errors):
    expected_errors.append("status of 409")
    open_console("new")
    page.get_by_label("Name", exact=True).fill("laps")
    page.get_by_label("Order", exact=True).select_option("asc")
    page.get_by_label("Segments", exact=True).fill("region, car")
    page.get_by_label("Highest score allowed").fill(str(2**63 - 1))
    locate_button(page, "Add a window").click()
    page.get_by_label("Window", exact=True).last.select_option(label="Custom…")
    page.get_by_label("Window name").last.fill("season")
    page.get_by_label("Cron schedule").last.fill("0 0 1 */3 *")
    locate_button(page, "Create board").click()
    expect(locate_card(page, "Ranking")).to_contain_text("No scores yet")
    definition = admin.board("laps")
    assert (definition["order"], definition["segments"], definition["max_score"]) == (
        "asc",
        ["region", "car"],
        2**63 - 1,
    )
    assert definition["windows"] == ["all", {"name": "season", "cron": "0 0 1 */3 *"}]

    page.get_by_role("link", name="New board").click()
    page.get_by_label("Name", exact=True).fill("laps")
    locate_button(page, "Create board").click()
    expect(page.get_by_role("alert")).to_contain_text("already a board")

    admin.submit("laps", "ana", 5)
    page.get_by_role("link", name="laps").click()
    page.get_by_role("link", name="Settings").click()
    page.get_by_label("Order", exact=True).select_option("desc")
    locate_button(page, "Save changes").click()
    expect(page.get_by_role("alert")).to_contain_text("order")
    admin.patch_board("laps", max_attempts=3)
    page.get_by_label("Order", exact=True).select_option("asc")
    page.get_by_label("Title").fill("Fastest laps")
    locate_button(page, "Save changes").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Fastest laps")
    assert admin.board("laps") == {**definition, "title": "Fastest laps", "max_attempts": 3}

    locate_button(page, "Delete…").click()
    page.get_by_label("Type its name").fill("laps")
    locate_button(page, "Delete board").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Send your first score")


def test_rank_table_updates_on_scores_and_picker_changes(page, open_console, admin):
    admin.put_board("arcade", windows=["all", "yearly"], segments=["region"])
    past_datetime = datetime.now(UTC) - timedelta(days=800)
    admin.submit_batch([Score("arcade", "old", 5, at=past_datetime)], backfill=True)
    admin.submit("arcade", "ana", 20, segments={"region": "DE"})
    admin.submit("arcade", "bo", 10, segments={"region": "FR"})
    open_console()
    expect(locate_player_names(page)).to_have_text(["ana", "bo", "old"])
    expect(locate_card(page, "Distribution")).to_contain_text("3 players")
    page.get_by_role("img", name="Players by score").press("ArrowRight")
    expect(locate_card(page, "Distribution")).to_contain_text("5 to 5: 1 player")

    page.get_by_role("link", name="bo", exact=True).focus()
    admin.submit("arcade", "bo", 2**53 + 1)
    expect(locate_player_names(page)).to_have_text(["bo", "ana", "old"])
    expect(locate_card(page, "Ranking")).to_contain_text("9,007,199,254,740,993")
    expect(page.get_by_role("link", name="bo", exact=True)).to_be_focused()

    page.get_by_label("Window").select_option("yearly")
    expect(locate_player_names(page)).to_have_text(["bo", "ana"])
    page.get_by_label("Segment", exact=True).select_option("region:DE")
    expect(locate_player_names(page)).to_have_text(["ana"])
    page.go_back()
    expect(locate_player_names(page)).to_have_text(["bo", "ana"])
    page.get_by_label("Period").select_option(label=f"Jan 1, {past_datetime.year}")
    expect(locate_player_names(page)).to_have_text(["old"])


def test_long_ranking_is_paginated(page, open_console, admin):
    admin.put_board("arcade")
    admin.submit_batch(Score("arcade", f"p{rank}", -rank) for rank in range(1, 28))
    open_console()
    page.get_by_role("link", name="Next").click()
    expect(locate_player_names(page)).to_have_text(["p26", "p27"])
    expect(page.get_by_role("link", name="Next")).to_be_hidden()


def test_finds_a_player_and_moderates_them(page, open_console, admin):
    player = "eu/cy?#%"
    admin.put_board("arcade", max_score=1000, review_beyond=500)
    for player_id, score in [("ana", 200), (player, 100), (player, 300), ("bo", 900)]:
        admin.submit("arcade", player_id, score)
    with pytest.raises(ToprankError):
        admin.submit("arcade", player, 5000)
    open_console()
    page.keyboard.press("/")
    page.keyboard.type(f"{player}\n")
    expect(locate_player_names(page, "Neighbours")).to_have_text([player, "ana"])
    expect(locate_card(page, "Refused scores")).to_contain_text("out_of_bounds")
    expect(page.locator(".stats > div", has_text="In the top")).to_contain_text("50%")

    locate_button(locate_card(page, "History"), "Void").first.click()
    expect(locate_player_names(page, "Neighbours")).to_have_text(["ana", player])
    locate_button(locate_card(page, "History"), "Approve").click()
    expect(locate_player_names(page, "Neighbours")).to_have_text([player, "ana"])

    locate_button(page, "Ban player").click()
    locate_button(page, "Ban").click()
    expect(locate_card(page, "Neighbours")).to_contain_text("A banned player is hidden")
    assert [entry.player for entry in admin.entries("arcade")] == ["ana"]
    page.get_by_role("link", name="Bans").click()
    locate_button(locate_card(page, "Banned players"), "Lift the ban").click()
    expect(locate_card(page, "Banned players")).to_contain_text("Nobody is banned")

    page.get_by_role("link", name="arcade").click()
    page.get_by_role("link", name="Review queue").click()
    locate_button(locate_card(page, "Held scores"), "Approve").click()
    expect(locate_card(page, "Held scores")).to_contain_text("accepted")
    assert [entry.player for entry in admin.entries("arcade")] == ["bo", player, "ana"]

    page.get_by_role("link", name="Audit log").click()
    expect(locate_card(page, "Entries")).to_contain_text("player.unban")


def test_does_not_approve_a_score_that_was_replaced_after_it_was_shown(
    page, open_console, admin, expected_errors
):
    expected_errors.append("409")
    admin.put_board("arcade", review_beyond=1000)
    for version, score in [(1, 900), (2, 2000)]:
        admin.submit("arcade", "ana", score, id="m", version=version)
    open_console("boards/arcade/review")
    expect(locate_card(page, "Held scores")).to_contain_text("2,000")
    admin.submit("arcade", "ana", 9_999_999, id="m", version=3)
    locate_button(locate_card(page, "Held scores"), "Approve").click()
    expect(locate_card(page, "Held scores")).to_contain_text("9,999,999")
    expect(page.get_by_text("has changed since it was read")).to_be_visible()
    assert admin.entry("arcade", "ana").score == 900

    page.get_by_role("link", name="ana").click()
    earlier_version_row = locate_card(page, "History").get_by_role("row", name="earlier version")
    locate_button(earlier_version_row, "Void").click()
    expect(earlier_version_row).to_contain_text("voided")
    assert admin.top("arcade").total == 0


def test_lowering_keep_periods_requires_confirmation(page, open_console, admin, expected_errors):
    expected_errors.append("409")
    admin.put_board("arcade", windows=["daily"])
    timestamps = [datetime.now(UTC) - timedelta(days=days) for days in (2, 3, 4)]
    admin.submit_batch([Score("arcade", "ana", 1, at=at) for at in timestamps], backfill=True)
    open_console("boards/arcade/settings")
    page.get_by_label("Periods to keep").fill("1")
    locate_button(page, "Save changes").click()
    expect(page.get_by_role("dialog")).to_contain_text("2 past periods of 'daily'")
    assert admin.board("arcade")["keep_periods"] is None
    locate_button(page, "Delete and save").click()
    expect(page.get_by_text("The board was saved.")).to_be_visible()
    assert admin.board("arcade")["keep_periods"] == 1


def test_creates_and_revokes_a_key(page, open_console, admin, guest_server):
    open_console("keys")
    locate_button(page, "New key").click()
    page.get_by_label("Name").fill("website")
    page.get_by_role("dialog").get_by_label("Boards").fill("level-*")
    locate_button(page, "Create key").click()
    key = page.locator("dialog pre").inner_text()
    locate_button(page, "Done").click()
    with Client(guest_server.url, key) as reader:
        assert list(reader.boards()) == []
        row = page.get_by_role("row", name="website reader level-*")
        locate_button(row, "Revoke").click()
        locate_button(page, "Revoke key").click()
        expect(row).to_have_count(0)
        with pytest.raises(ToprankError, match="unauthorized"):
            list(reader.boards())


def test_reader_key_shows_ranks_and_permission_errors(page, admin, guest_server, expected_errors):
    expected_errors.append("status of 403")
    admin.put_board("arcade")
    admin.submit("arcade", "ana", 1)
    page.goto(f"{guest_server.url}/#key={admin.create_key('reader', 'viewer').key}")
    page.get_by_role("link", name="ana").click()
    expect(locate_player_names(page, "Neighbours")).to_have_text(["ana"])
    expect(locate_card(page, "History")).to_contain_text("needs a server or admin key")


def test_health_page_shows_version_and_request_rate(page, open_console, admin):
    version = admin.request("GET", "/v1/status")["version"]
    open_console("health")
    expect(locate_card(page, "Server")).to_contain_text(version)
    expect(locate_card(page, "Requests")).not_to_contain_text("Peak 0 ")


def test_markup_is_escaped_and_mobile_layout_does_not_overflow(page, open_console, admin):
    admin.put_board("arcade", title=MARKUP, segments=["region"], review_beyond=5)
    for score in (1, 9):
        admin.submit("arcade", MARKUP, score, id=f"{MARKUP}{score}", name=MARKUP, segments={"region": MARKUP})
    admin.create_key("reader", MARKUP)
    page.set_viewport_size({"width": 360, "height": 700})
    open_console()

    def assert_escaped_without_overflow(element):
        expect(element).to_contain_text(MARKUP)
        assert page.locator("img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360

    assert_escaped_without_overflow(locate_player_names(page))
    locate_player_names(page).click()
    assert_escaped_without_overflow(locate_player_names(page, "Neighbours"))
    open_console("boards/arcade/review")
    assert_escaped_without_overflow(locate_player_names(page, "Held scores"))
    for link, title in [("Keys", "Active keys"), ("Audit log", "Entries")]:
        locate_button(page, "Menu").click()
        page.get_by_role("link", name=link).click()
        assert_escaped_without_overflow(locate_card(page, title))


def test_api_reference_lists_every_operation(page, guest_server, admin):
    paths = admin.request("GET", "/openapi.json")["paths"]
    page.goto(f"{guest_server.url}/docs")
    expect(page.locator("details.card")).to_have_count(sum(map(len, paths.values())))
    page.get_by_label("Filter calls").fill("submit a score")
    operation = page.locator("details.card:visible")
    operation.locator("summary").first.click()
    operation.get_by_text("Fields of WindowStanding").click()
    expect(operation.get_by_text("changed", exact=True)).to_be_visible()
