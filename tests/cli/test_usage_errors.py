"""Repeated options, and the hint that is printed after a connection failure."""

import socket
from threading import Thread

import pytest
from click.testing import CliRunner

from stack.ports import HOST, find_free_port
from toprank.cli import main


def run_command(url, *arguments):
    return CliRunner().invoke(main, arguments, env={"TOPRANK_URL": url}, catch_exceptions=False)


@pytest.mark.parametrize(
    ("arguments", "option"),
    [
        ("top b --segment region:DE --segment mode:duo", "--segment"),
        ("export b --segment=region:DE --segment=mode:duo", "--segment"),
        ("export --top 1 b --top 2", "--top"),
        ("import b - --score kills --score deaths", "--score"),
        ("import b - --segment region=country --segment region=city", "--segment"),
        ("keys create --role reader --role admin", "--role"),
        ("keys --key one --key two", "--key"),
        ("serve --trusted-proxies 127.0.0.2 --trusted-proxies 127.0.0.3 --port none", "--trusted-proxies"),
    ],
)
def test_repeated_single_valued_option_is_a_usage_error(arguments, option):
    result = run_command(f"http://{HOST}:{find_free_port()}", *arguments.split())
    message = result.stderr.splitlines()[-1]
    assert result.exit_code == 2 and option in message and "more than once" in message


def test_flags_and_multi_valued_options_may_be_repeated(server):
    for arguments in ("keys create --role reader --board a --board b", "verify absent --repair --repair"):
        result = run_command(server.url, *arguments.split(), "--key", "wrong")
        assert result.exit_code == 1 and "TOPRANK_KEY" in result.stderr


@pytest.mark.parametrize("arguments", [["boards"], ["export", "b"]])
def test_tls_error_is_reported_without_the_serve_hint(server, redis_tls, arguments):
    for port, cause in [(server.port, "SSL"), (redis_tls.port, "CERTIFICATE_VERIFY_FAILED")]:
        (line,) = run_command(f"https://{HOST}:{port}", *arguments).stderr.splitlines()
        assert "TLS" in line and cause in line and "SSL_CERT_FILE" in line and "toprank serve" not in line


def test_truncated_response_is_reported_without_the_serve_hint():
    def send_truncated_response():
        with listener.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\nrank")

    with socket.create_server((HOST, 0)) as listener:
        Thread(target=send_truncated_response, daemon=True).start()
        result = run_command(f"http://{HOST}:{listener.getsockname()[1]}", "export", "b")
    assert (
        result.exit_code == 1
        and "no complete response" in result.stderr
        and "toprank serve" not in result.stderr
    )
