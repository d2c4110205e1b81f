"""libpq's TLS options in the store's URL either work or give an error that names the cause."""

import asyncio

import asyncpg
import pytest

from stack import Postgres, get_certificates
from toprank.problem import StartupError
from toprank.store.postgres import PostgresDriver

# The test certificate's common name is "localhost", so it also authenticates a role of that name.
HBA_RULES = "hostssl all localhost all cert\nhostssl all toprank all trust\nhost postgres toprank all trust\n"


@pytest.fixture(scope="module")
def tls_postgres():
    async def create_role():
        admin = await asyncpg.connect(server.url)
        await admin.execute("CREATE ROLE localhost LOGIN SUPERUSER")
        await admin.execute("CREATE DATABASE tls_only")
        await admin.close()

    with Postgres(tls=True) as server:
        asyncio.run(create_role())
        (server.directory / "data" / "pg_hba.conf").write_text(HBA_RULES)
        server.restart()
        yield server


@pytest.fixture
def open_with_options(tls_postgres, open_store, monkeypatch, tmp_path):
    """Opens a database that only accepts TLS. The system's CA bundle is the test authority."""
    files = get_certificates()
    monkeypatch.setenv("HOME", str(tmp_path))  # No ~/.postgresql/root.crt.
    monkeypatch.setenv("SSL_CERT_FILE", str(files.authority))

    async def open_with_options(options, user="toprank", host="localhost"):
        query = options.format(**files._asdict(), missing=tmp_path / "missing", directory=tmp_path)
        return await open_store(
            PostgresDriver(f"postgresql://{user}@{host}:{tls_postgres.port}/tls_only?{query}")
        )

    return open_with_options


@pytest.mark.parametrize(
    ("options", "user"),
    [
        ("sslrootcert=system", "toprank"),
        ("sslmode=verify-full&sslrootcert=system", "toprank"),
        ("sslmode=verify-full&sslrootcert={authority}", "toprank"),
        ("sslmode=require&channel_binding=prefer", "toprank"),
        ("sslmode=require&channel_binding=disable", "toprank"),
        ("sslrootcert=system&sslcert={certificate}&sslkey={key}", "localhost"),
    ],
)
async def test_supported_options_connect(open_with_options, options, user):
    store = await open_with_options(options, user)
    assert (await store.read().get_settings())["epoch"] == store.epoch


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("sslmode=verify-full", "sslrootcert=FILE.*sslrootcert=system"),
        ("sslmode=verify-ca", "sslrootcert=FILE"),
        ("sslmode=require&sslrootcert=system", "needs `sslmode=verify-full`"),
        ("sslmode=verify-full&sslrootcert={missing}", "`sslrootcert`.*No such file"),
        ("sslmode=verify-full&sslrootcert={directory}", "`sslrootcert`.*Is a directory"),
        ("sslmode=verify-full&sslrootcert={authority}&sslcrl={missing}", "`sslcrl`.*No such file"),
        ("sslcert={missing}&sslkey={key}", "`sslcert`.*No such file"),
        ("sslcert={certificate}&sslkey={missing}", "`sslkey`.*No such file"),
        ("sslmode=require&channel_binding=require", "`channel_binding=require` is not supported"),
        ("channel_binding=maybe", "`channel_binding` must be"),
        ("sslmode=disable", "pg_hba.conf.*`sslmode`"),
    ],
)
async def test_invalid_option_is_named_in_the_error(open_with_options, options, cause):
    with pytest.raises(StartupError, match=cause):
        await open_with_options(options)


async def test_sslrootcert_system_verifies_the_issuer(open_with_options, monkeypatch, tmp_path):
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(StartupError, match=r"certificate failed verification.*`sslrootcert`"):
        await open_with_options("sslrootcert=system")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing"))
    with pytest.raises(StartupError, match="no CA bundle"):
        await open_with_options("sslrootcert=system")


async def test_sslrootcert_system_verifies_the_host_name(open_with_options):
    # This short form of 127.0.0.1 reaches the same server, but is not in its certificate.
    with pytest.raises(StartupError, match="does not match the host") as raised:
        await open_with_options("sslrootcert=system", host="127.1")
    assert "127.1" not in str(raised.value)


async def test_environment_variables_are_defaults_for_the_options(open_with_options, monkeypatch):
    monkeypatch.setenv("PGSSLROOTCERT", "system")
    await open_with_options("sslmode=verify-full")
    monkeypatch.setenv("PGCHANNELBINDING", "require")
    await open_with_options("channel_binding=prefer")
    with pytest.raises(StartupError, match="`channel_binding=require` is not supported"):
        await open_with_options("")
