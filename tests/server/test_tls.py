"""HTTPS and WSS."""

import asyncio
import json
import os
import shutil
import signal
import socket
import ssl
from contextlib import suppress

import httpx
import pytest
from websockets.asyncio.client import connect

from stack import Toprank
from stack.service import run_command
from stack.service import wait_until as block_until
from stack.tls import get_certificates
from tests.harness import Api, Server
from tests.polling import wait_until
from tests.server.raw_client import HEALTH_REQUEST, exchange, open_streams
from tests.workers.processes import pause_other_workers
from toprank.problem import StartupError
from toprank.server.tls import TlsFiles, TlsTransport

LARGE_SCORES = [{"player": index, "score": index, "metadata": {"a": "x" * 2000}} for index in range(1000)]


@pytest.fixture
def tls_files(tmp_path):
    certificates = get_certificates()
    return TlsFiles(
        shutil.copy(certificates.certificate, tmp_path / "server.crt"),
        shutil.copy(certificates.key, tmp_path / "server.key"),
    )


@pytest.fixture
def client_context():
    return ssl.create_default_context(cafile=get_certificates().authority)


@pytest.fixture
async def api(make_settings, tls_files):
    async with Server(make_settings("sqlite+memory"), listening=True, tls_files=tls_files) as server:
        yield server


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3], ids=["1.2", "1.3"])
async def test_large_requests_responses_and_pushes(api, client_context, version):
    client_context.maximum_version = version
    address = f"127.0.0.1:{api.port}"
    async with (
        httpx.AsyncClient(base_url=f"https://{address}", verify=client_context, trust_env=False) as http,
        connect(f"wss://{address}/v1/live", ssl=client_context, proxy=None, max_size=None) as websocket,
    ):
        https_api = Api(http)
        await https_api.put_board(public=True)
        await https_api.submit_batch(LARGE_SCORES)
        page = await https_api.read("top", limit=1000)
        assert page["total"] == 1000 and page == await api.read("top", limit=1000)
        await websocket.send('{"type": "subscribe", "id": 1, "board": "b", "limit": 1000}')
        assert len(json.loads(await websocket.recv())["page"]["entries"]) == 1000
    assert websocket.close_code == 1000
    await wait_until(lambda: not api.listener._group.connections)


async def test_a_client_that_stops_reading_is_reset(make_settings, tls_files, client_context):
    settings = make_settings("sqlite+memory")
    async with Server(settings, listening=True, tls_files=tls_files, idle_timeout_seconds=1) as api:
        await api.put_board(public=True)
        await api.submit_batch(LARGE_SCORES)
        async with open_streams(api.port, ssl=client_context) as (reader, writer):
            writer.write(b"GET /v1/boards/b/top?limit=1000 HTTP/1.1\r\nhost: x\r\n\r\n" * 20)
            await wait_until(lambda: not api.listener._group.connections)
            with pytest.raises(ConnectionResetError):
                await reader.read()


async def test_data_after_close_notify_is_not_buffered(api, client_context, monkeypatch):
    def send_data_after_close_notify():
        with socket.create_connection(("127.0.0.1", api.port), 30) as tcp_socket:
            with client_context.wrap_socket(tcp_socket.dup(), server_hostname="localhost") as tls_socket:
                tls_socket.setblocking(False)
                with suppress(ssl.SSLError):
                    tls_socket.unwrap()
            block_until(lambda: transports, "close_notify", 30)
            tcp_socket.sendall(bytes(20_000_000))

    def keep_open_after_eof(transport):
        """`HttpProtocol` does this while it has responses to send."""
        transports.append(transport)
        return True

    transports = []
    monkeypatch.setattr(TlsTransport, "eof_received", keep_open_after_eof)
    await asyncio.to_thread(send_data_after_close_notify)
    assert transports[0]._incoming.pending == 0
    transports[0].abort()


async def test_plain_http_and_an_incomplete_handshake_are_disconnected(api, monkeypatch, caplog):
    monkeypatch.setattr("toprank.server.tls._HANDSHAKE_TIMEOUT_SECONDS", 0.1)
    assert b"HTTP" not in await exchange(api.port, HEALTH_REQUEST)
    async with open_streams(api.port) as (reader, writer):
        writer.write(b"\x16\x03\x01")
        assert await reader.read() == b""
    assert caplog.records == []


async def test_the_handshake_timeout_ends_with_the_handshake(api, monkeypatch, client_context):
    monkeypatch.setattr("toprank.server.tls._HANDSHAKE_TIMEOUT_SECONDS", 0.5)
    async with open_streams(api.port, ssl=client_context) as (reader, writer):
        await asyncio.sleep(0.6)
        writer.write(b"GET /healthz HTTP/1.1\r\nhost: x\r\nconnection: close\r\n\r\n")
        assert (await reader.read()).endswith(b'{"status":"alive"}')


def test_an_invalid_file_is_named_with_the_reason(tls_files, tmp_path):
    certificate, key = tls_files
    run_command(
        ["openssl", "pkey", "-in", key, "-aes128", "-passout", "pass:x", "-out", tmp_path / "aes.key"]
    )
    for files, expected_message in [
        (TlsFiles(tmp_path / "missing", key), "cannot read the TLS certificate .*missing: No such file"),
        (TlsFiles(certificate, tmp_path), "cannot read the TLS key .*: Is a directory"),
        (TlsFiles(key, certificate), "server.key with the key .*server.crt: expected a certificate"),
        (TlsFiles(get_certificates().authority, key), "the key does not match the certificate"),
        (TlsFiles(certificate, tmp_path / "aes.key"), "aes.key is encrypted"),
    ]:
        with pytest.raises(StartupError, match=expected_message):
            files.load_context()


def test_sighup_reloads_the_certificate_in_every_worker_and_keeps_the_old_one_if_the_new_is_invalid(
    tls_files,
):
    class TlsToprank(Toprank):
        def is_ready(self):
            return f"listening on https://127.0.0.1:{self.port}" in self.read_output()

    def is_serving(path):
        served_pems = []
        for pid in server.list_worker_pids():
            with pause_other_workers(server, pid):
                served_pems.append(ssl.get_server_certificate(("127.0.0.1", server.port), timeout=30))
        return (
            list(map(ssl.PEM_cert_to_DER_cert, served_pems))
            == [ssl.PEM_cert_to_DER_cert(path.read_text())] * 2
        )

    def reload(expected_message):
        os.kill(server.list_pids()[0], signal.SIGHUP)
        block_until(lambda: server.read_output().count(expected_message) == 2, expected_message, 10)

    certificates = get_certificates()
    variables = {"TOPRANK_TLS_CERTIFICATE": str(tls_files.certificate), "TOPRANK_TLS_KEY": str(tls_files.key)}
    client_context = ssl.create_default_context(cafile=certificates.authority)
    with (
        TlsToprank(env=variables, workers=2) as server,
        client_context.wrap_socket(
            socket.create_connection(("127.0.0.1", server.port), 30), server_hostname="localhost"
        ) as connection,
    ):
        assert is_serving(certificates.certificate)  # Both workers have started.
        shutil.copy(certificates.authority, tls_files.certificate)
        reload("the key does not match the certificate")
        assert is_serving(certificates.certificate)
        shutil.copy(certificates.authority.with_suffix(".key"), tls_files.key)
        reload("reloaded the TLS certificate")
        assert is_serving(certificates.authority)
        connection.sendall(HEALTH_REQUEST)
        assert connection.recv(12) == b"HTTP/1.1 200"
