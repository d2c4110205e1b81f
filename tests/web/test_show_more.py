import re

from playwright.sync_api import expect

from toprank.client import Score


def test_show_more_resumes_after_a_failed_fetch(page, guest_server, admin, expected_errors):
    expected_errors.append("ERR_FAILED")
    admin.put_board("arcade")
    admin.submit_batch(Score("arcade", "ana", score) for score in range(120))
    # A first page of 70 makes the fetch fail in the middle of a batch of 50 rows.
    page.route(re.compile("/history$"), lambda route: route.continue_(url=f"{route.request.url}?limit=70"))
    page.goto(f"{guest_server.url}/#key={guest_server.key}")
    expect(page.get_by_role("heading", level=1)).to_be_visible()
    page.goto(f"{guest_server.url}/#/boards/arcade/players/ana")
    history = page.get_by_role("region", name="History", exact=True)
    rows, show_more = history.locator("tbody tr"), history.get_by_role("button", name="Show more")
    expect(rows).to_have_count(50)

    next_page = re.compile(r"/history\?.*cursor=")
    page.route(next_page, lambda route: route.abort())
    show_more.click()
    expect(page.locator(".toasts p")).to_be_visible()
    page.unroute(next_page)

    show_more.click()
    expect(rows).to_have_count(120)
    expect(show_more).to_be_enabled()
    show_more.click()
    expect(show_more).to_be_hidden()
    expect(rows).to_have_count(120)
