"""Calls that hang, crowds of calls, several workers, and a server that is told to stop."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import httpx
import pytest

from cacheapp import Cache
from cacheapp.gateway.shared_calls import waiting_callers
from cacheapp.system import supervise
from tests.support import replies, services
from tests.support.asks import ASK, CHAT, STREAM, is_hit
from tests.support.link import Link
from tests.support.programs import eventually
from tests.support.server import Server


@pytest.fixture
def never():
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def own_proxy(provider, tmp_path):
    """Starts a server, and gives it with a client whose base URL stands for the provider."""
    with ExitStack() as stack:

        def start(*arguments, **env):
            (tmp_path / "team").mkdir()
            server = Server(tmp_path / "home", tmp_path / "team", *arguments, env=env)
            stack.callback(server.stop)
            server.cli("upstream", "add", "open", provider.url)
            headers = {"Cacheapp-Token": server.token("write"), "Connection": "close"}
            options = {"base_url": f"{server.url}/proxy/team/open", "headers": headers, "timeout": 60}
            return server, stack.enter_context(httpx.Client(**options, limits=httpx.Limits(max_connections=None)))

        yield start


def test_a_retry_does_not_wait_behind_a_hung_call(door, provider, never):
    provider.will_send(replies.chat("Too late."), before=never)
    with pytest.raises(httpx.TimeoutException):
        door.client.post(CHAT, json=ASK, timeout=2)
    eventually(lambda: door.waiting() == 0)
    assert "Reply 2." in door.client.post(CHAT, json=ASK).text
    assert is_hit(door.client.post(CHAT, json=ASK))
    eventually(lambda: provider.calls[0].left)


def test_a_waiter_keeps_its_own_timeout_and_its_retry_gets_its_own_call(door, provider, never):
    provider.will_send(replies.chat("Too late."), before=never)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(door.client.post, CHAT, json=ASK)
        eventually(lambda: provider.calls)
        with pytest.raises(httpx.TimeoutException):
            door.client.post(CHAT, json=ASK, timeout=2)
        eventually(lambda: door.waiting() == 1)
        assert "Reply 2." in door.client.post(CHAT, json=ASK).text
        never.set()
        assert "Reply 2." in first.result().text


@pytest.mark.slow
def test_past_the_cap_is_429_until_a_caller_leaves(own_proxy, provider, never):
    _, client = own_proxy(CACHEAPP_UPSTREAM_CALLS="2")
    client.post(CHAT, json=ASK)
    events = replies.chat_events("Seven.")
    with ExitStack() as stack:
        for number in range(2):
            provider.will_send([events[0], never])
            stack.enter_context(client.stream("POST", CHAT, json={**STREAM, "n": number}))
        busy = client.post(CHAT, json={})
        assert (busy.status_code, busy.headers["retry-after"]) == (429, "2")
        assert is_hit(client.post(CHAT, json=ASK))
    eventually(lambda: client.post(CHAT, json={}).status_code == 200)


@pytest.mark.slow
def test_hits_and_pages_answer_beside_300_slow_calls_and_1500_idle_connections(own_proxy, provider):
    supervise.allow_open_files()
    server, client = own_proxy()
    client.post(CHAT, json=ASK)
    provider.gate = threading.Event()

    async def crowd():
        options = {"base_url": client.base_url, "headers": client.headers, "timeout": 60}
        async with httpx.AsyncClient(**options, limits=httpx.Limits(max_connections=None)) as many:
            return await asyncio.gather(*(many.post(CHAT, json={**ASK, "seed": n}) for n in range(300)))

    with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        stack.callback(provider.gate.set)
        for _ in range(1500):
            stack.enter_context(closing(socket.create_connection(("127.0.0.1", client.base_url.port))))
        answers = pool.submit(asyncio.run, crowd())
        eventually(lambda: len(provider.calls) == 301)
        assert is_hit(client.post(CHAT, json=ASK))
        assert "Recent activity" in server.session().words("/caches/team")
        provider.gate.set()
        assert {each.status_code for each in answers.result()} == {200}


@pytest.mark.slow
def test_with_two_workers_every_caller_of_a_stream_gets_what_a_rerun_gets(own_proxy, provider, tmp_path):
    _, client = own_proxy("--workers", 2)
    for seed in range(10):
        provider.gate = threading.Event()
        threading.Timer(0.2, provider.gate.set).start()
        with ThreadPoolExecutor(6) as pool:
            bodies = set(pool.map(lambda ask: client.post(CHAT, json=ask).content, [{**STREAM, "seed": seed}] * 6))
        assert bodies == {client.post(CHAT, json={**STREAM, "seed": seed}).content}
    assert len(provider.calls) == 10
    eventually(lambda: not list(tmp_path.glob("team/.cacheapp/calls/*")))


@pytest.mark.slow
@pytest.mark.parametrize("is_in_time", [True, False])
def test_a_server_that_is_told_to_stop_ends_its_calls_within_its_limit(own_proxy, provider, tmp_path, is_in_time):
    server, client = own_proxy(CACHEAPP_SHUTDOWN_TIMEOUT="60" if is_in_time else "1")
    provider.gate = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(client.post, CHAT, json=ASK)
        eventually(lambda: provider.calls)
        server.close_clients()
        server.process.terminate()
        if is_in_time:
            eventually(lambda: "Waiting up to 60 s" in server.output)
            with pytest.raises(httpx.TransportError):
                client.post(CHAT, json={}, timeout=1)
            provider.gate.set()
            assert "Reply 1." in answer.result().text
        server.process.wait(30)
        assert is_in_time or isinstance(answer.exception(), httpx.TransportError)
    assert (len(provider.calls), len(list(tmp_path.glob("team/??/*.rds")))) == (1, is_in_time)


def test_a_known_token_and_cache_go_on_while_postgresql_is_down(own_proxy, provider):
    database = httpx.URL(services.new_database())
    with Link(str(database)) as link:
        server, client = own_proxy(CACHEAPP_DATABASE_URL=str(database.copy_with(port=httpx.URL(link.url).port)))
        client.post(CHAT, json=ASK)
        link.cut()
        eventually(lambda: httpx.get(f"{server.url}/healthz", timeout=30).status_code == 503)
        # For longer than anything is remembered while the database answers.
        threading.Event().wait(3)
        assert is_hit(client.post(CHAT, json=ASK))
        assert "stored" in client.post(CHAT, json={}).headers["cache-status"]
        assert (
            client.post(CHAT, json=ASK, headers={"Cacheapp-Token": "cacheapp_" + "0" * 48}, timeout=30).status_code
            == 503
        )


def test_a_caller_who_closes_its_client_leaves_the_shared_call_to_the_others(tmp_path, provider):
    provider.will_send(replies.chat("Late."), before=(answering := threading.Event()))

    async def ask(cache):
        async with cache.async_http_client() as client:
            return await client.post(provider.url + CHAT, json=ASK)

    async def until(condition):
        await asyncio.to_thread(eventually, condition)

    async def both(cache):
        first = asyncio.create_task(ask(cache))
        await until(lambda: provider.calls)
        second = asyncio.create_task(ask(cache))
        await until(lambda: waiting_callers() == 2)
        first.cancel()
        await asyncio.wait([first])
        answering.set()
        return await second

    with Cache(tmp_path / "cache") as cache:
        assert "Late." in asyncio.run(both(cache)).text
