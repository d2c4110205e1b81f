"""The last phase of a run: wait until every server has caught up, then read every window."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from math import inf

from tests.faults.history import replay_pages
from tests.polling import wait_until

RECOVERY_TIMEOUT_SECONDS = 90
_PUSH_TIMEOUT_SECONDS = 20


wait_for_recovery = partial(wait_until, timeout_seconds=RECOVERY_TIMEOUT_SECONDS, interval_seconds=0.05)


async def wait_for_catch_up(clients, gauge_name):
    """Wait until the lag gauge `gauge_name` shows that every server has caught up to the current time."""
    started_at = time.time()

    async def has_caught_up(client):
        return time.time() - await client.get_gauge(gauge_name) > started_at

    for client in clients:
        await wait_for_recovery(
            partial(has_caught_up, client), description=f"{gauge_name} to fall on server {client.number}"
        )


async def run_final_reads(clients, subscriptions_by_server):
    history = clients[0].history
    last_submitted_at = history.submissions[-1].request.started_at
    windows = [window for window, (start, _) in history.windows.items() if start <= last_submitted_at]
    deadlines = [history.get_deadline(window) for window in windows if history.get_deadline(window) < inf]
    await asyncio.sleep(max(deadlines, default=0) - time.time())
    await wait_for_catch_up(clients, "closing_delay_seconds")
    # Ignore a timeout: the checker reports any missing webhook.
    with suppress(TimeoutError):
        await wait_for_recovery(partial(_are_webhooks_delivered, clients[0]), description="webhooks")
    await wait_for_catch_up(clients, "feed_lag_seconds")
    for client, subscriptions in zip(clients, subscriptions_by_server, strict=True):
        client.is_quiescent = True
        await _read_all_windows(client, windows)
        with suppress(TimeoutError):
            await wait_for_recovery(
                partial(_compare_pushes_with_reads, client, subscriptions),
                description="pushes",
                timeout_seconds=_PUSH_TIMEOUT_SECONDS,
            )
        assert subscriptions, f"server {client.number} has no open subscription"


async def _are_webhooks_delivered(client):
    """Whether every non-empty period has closed and its webhook has been delivered."""
    history, response = client.history, await client.send_request("GET", f"{client.path}/webhooks")
    if not response:
        return False
    delivered_windows = {
        delivery["window"] for delivery in response.json()["deliveries"] if delivery["status"] == "delivered"
    }
    for window in history.windows.keys() - delivered_windows:
        if history.get_deadline(window) < time.time():
            page = await client.read_top(window)
            if not page or page["total"] or not page["period"]["closed"]:
                return False
    return True


async def _read_all_windows(client, windows):
    history = client.history
    sample = [
        submission for submission in history.submissions[::-97][:10] if submission.player not in history.bans
    ]
    calls = [partial(client.read_listing, window) for window in windows]
    calls += [partial(client.read_export, window) for window in windows if window != "era"]
    calls += [
        partial(client.look_up_players, window, [submission.player for submission in sample])
        for window in windows
    ]
    calls += [partial(client.read_around, "all", submission.player) for submission in sample]
    # Resubmit last, because resending a lost submission would hide its loss. A duplicate's receipt also
    # contains ranks.
    calls += [partial(client.submit_score, submission) for submission in sample]
    for call in calls:
        await wait_for_recovery(call, description=f"a response to {call.func.__name__}")


async def _compare_pushes_with_reads(client, subscriptions):
    all_match = bool(subscriptions)
    for subscription in list(subscriptions):
        subscription.final_page = await (
            client.read_around(subscription.window, subscription.player)
            if subscription.player
            else client.read_top(subscription.window)
        )
        pushed_entries = [page["entries"] for _, page in replay_pages(subscription)]
        all_match = (
            all_match
            and bool(subscription.final_page)
            and pushed_entries[-1:] == [subscription.final_page["entries"]]
        )
    return all_match
