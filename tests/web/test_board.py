"""The board page, the element, and the example game."""

import json
import re
from pathlib import Path

from playwright.sync_api import expect

GAME_DIRECTORY = Path(__file__).parents[2] / "examples/browser-game"
MARKUP = "<img src=x onerror=alert(1)>"
RECORD_ANIMATIONS_SCRIPT = """
    window.animatedPlayers = [];
    const animate = Element.prototype.animate;
    Element.prototype.animate = function (frames, options) {
      if (frames.transform) animatedPlayers.push(this.dataset.player);
      return animate.call(this, frames, options);
    };
"""


def locate_part(page, name):
    return page.locator(f"[part~={name}]")


def test_public_board_needs_no_key_and_animates_moved_rows(page, guest_server, admin):
    admin.put_board("laps", public=True, order="asc", format="time", decimals=3, windows=["yearly"])
    for player, seconds in [("ana", "83.456"), ("marked", "3725.5"), ("first", "9")]:
        admin.submit("laps", player, seconds)
    page.add_init_script(RECORD_ANIMATIONS_SCRIPT)
    page.goto(f"{guest_server.url}/b/laps")
    expect(locate_part(page, "score")).to_have_text(["0:09.000", "1:23.456", "1:02:05.500"])
    expect(locate_part(page, "countdown")).to_have_text(re.compile(r"Resets in .*\d:\d\d$"))
    expect(locate_part(page, "countdown")).not_to_have_text(locate_part(page, "countdown").inner_text())

    admin.submit("laps", "marked", 60, name=MARKUP)
    expect(locate_part(page, "name")).to_have_text(["first", MARKUP, "ana"])
    assert set(page.evaluate("animatedPlayers")) == {"ana", "marked"}
    assert page.locator("img").count() == 0


def test_private_board_reads_key_from_url_fragment(page, guest_server, admin, expected_errors):
    expected_errors.append("status of 401")
    admin.put_board("secret")
    admin.submit("secret", "ana", 1)
    new_key = admin.create_key("reader", "projector")
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.on("websocket", lambda socket: urls.append(socket.url))
    page.goto(f"{guest_server.url}/b/secret")
    expect(page.get_by_role("alert")).to_contain_text("needs a key")
    page.goto(f"{guest_server.url}/b/secret#key={new_key.key}")
    expect(locate_part(page, "name")).to_have_text(["ana"])
    assert new_key.key not in "".join(urls)
    admin.delete_key(new_key.id)
    expect(page.get_by_role("alert")).to_contain_text("revoked")


def test_other_origin_can_frame_board_but_not_console(
    page, guest_server, admin, site_url, tmp_path, expected_errors
):
    expected_errors.append("frame-ancestors")
    admin.put_board("arcade", public=True)
    admin.submit("arcade", "ana", 1)
    frames = f'<iframe src="{guest_server.url}/b/arcade"></iframe><iframe src="{guest_server.url}/"></iframe>'
    (tmp_path / "index.html").write_text(f'<link rel="icon" href="data:,">{frames}')
    with page.context.expect_console_message(lambda message: "frame-ancestors" in message.text):
        page.goto(site_url)
    expect(locate_part(page.frame_locator("iframe >> nth=0"), "name")).to_have_text(["ana"])


def test_element_resubscribes_when_attributes_change(page, guest_server, admin, site_url, tmp_path):
    admin.put_board("arcade", public=True)
    for rank in range(1, 7):
        admin.submit("arcade", f"p{rank}", -rank)
    (tmp_path / "index.html").write_text(
        f'<link rel="icon" href="data:,"><script type="module" src="{guest_server.url}/toprank-board.js">'
        '</script><toprank-board board="arcade" limit="2" player="p4" radius="1"></toprank-board>'
    )
    page.goto(site_url)
    expect(locate_part(page, "name")).to_have_text(["p1", "p2"])
    with page.expect_websocket() as socket_info:
        page.locator("toprank-board").evaluate("board => board.setAttribute('view', 'around')")
    expect(locate_part(page, "name")).to_have_text(["p3", "p4", "p5"])
    expect(locate_part(page, "me")).to_contain_text("p4")
    with socket_info.value.expect_event("close"):
        page.locator("toprank-board").evaluate("board => board.remove()")


def test_example_game_reuses_guest_across_page_loads(page, guest_server, admin, site_url, tmp_path):
    for file in GAME_DIRECTORY.iterdir():
        (tmp_path / file.name).write_text(file.read_text().replace("http://127.0.0.1:8080", guest_server.url))
    admin.put_board("dots", **json.loads((GAME_DIRECTORY / "board.json").read_text()))
    for name in ("Ana", "Ana B"):
        page.goto(site_url)
        page.get_by_label("Your name").fill(name)
        page.get_by_role("button", name="Play").click()
        for _ in range(5):
            page.get_by_role("button", name="The dot").click()
        expect(page.get_by_role("status")).to_contain_text("You are number 1 of 1")
        expect(locate_part(locate_part(page, "me"), "name")).to_have_text(name)
    (entry,) = admin.entries("dots", window="all")
    assert len(list(admin.history("dots", entry.player))) == 2
