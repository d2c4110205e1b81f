"""An update with only a `total` reaches the element, through the JavaScript client, and a Python watch."""

from contextlib import closing

from playwright.sync_api import expect


def test_total_only_update_reaches_element_and_watch(page, guest_server, admin):
    admin.put_board("totals", public=True)
    admin.submit("totals", "leader", 9)
    page.goto(f"{guest_server.url}/b/totals")
    page.locator("toprank-board").evaluate("element => element.setAttribute('limit', 1)")
    expect(page.locator("[part~=about]")).to_contain_text("1 player")
    with closing(admin.watch_top("totals", 1)) as pages:
        entries = next(pages).entries
        admin.submit("totals", "hidden", 1)
        updated_page = next(pages)
    assert (updated_page.total, updated_page.entries) == (2, entries)
    expect(page.locator("[part~=about]")).to_contain_text("2 players")
    expect(page.locator("[part~=name]")).to_have_text(["leader"])
