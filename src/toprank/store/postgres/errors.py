"""Error messages for PostgreSQL failures. The original messages can contain host names or a password."""

import socket
import ssl

import asyncpg

from toprank.store.postgres.url import UrlOptionError, describe_unreadable_file

TABLE_CONFLICT_MESSAGE = "the database already has a table with the same name as one of toprank's"

_HOST_MISMATCH_CODES = (62, 64)  # OpenSSL's X509_V_ERR_HOSTNAME_MISMATCH and X509_V_ERR_IP_ADDRESS_MISMATCH
_CONNECTION_LOST_MESSAGE = "the connection to PostgreSQL was lost"
_CAUSE_BY_SQLSTATE = {
    "08": _CONNECTION_LOST_MESSAGE,
    "25006": "PostgreSQL is read-only",
    "25P03": "the transaction was idle for too long",
    "28": "PostgreSQL refused the user name or password",
    "28000": "PostgreSQL refused the user: check the user name, pg_hba.conf, `sslmode` and `sslcert`",
    "3D000": "the database does not exist",
    "3F000": "the PostgreSQL user has no schema to create tables in",
    "40": "the transaction was rolled back by a deadlock or a serialization failure",
    "42501": "the PostgreSQL user lacks a privilege on the database, its schema or its tables",
    "42P07": TABLE_CONFLICT_MESSAGE,
    "53": "PostgreSQL is out of resources",
    "53100": "PostgreSQL's disk is full",
    "53300": "PostgreSQL has too many connections",
    "54000": "PostgreSQL is at one of its limits, such as that of transaction ids; its log says which",
    "55P03": "another transaction held a lock for too long",
    "57": "PostgreSQL is shutting down or starting",
    "57014": "the PostgreSQL statement timed out or was cancelled",
    "58": "PostgreSQL had a system or I/O error",
    "XX001": "PostgreSQL found corrupt data",
    "XX002": "PostgreSQL found a corrupt index",
}


def describe_outage(error: Exception, *, is_closed: bool) -> str | None:
    """Return the cause if `error` is due to the database's state, or None if it is a bug in the query."""
    if isinstance(error, TimeoutError):
        return "PostgreSQL did not respond before the timeout"
    sqlstate = error.sqlstate if isinstance(error, asyncpg.PostgresError) else ""
    cause = _CAUSE_BY_SQLSTATE.get(sqlstate) or _CAUSE_BY_SQLSTATE.get(sqlstate[:2])
    return cause or (_CONNECTION_LOST_MESSAGE if is_closed or isinstance(error, OSError) else None)


def describe_connection_error(error: Exception, url: str) -> str:
    """Return the reason why connecting to `url` failed."""
    match error:
        case UrlOptionError():
            return str(error)
        case FileNotFoundError() | PermissionError() | IsADirectoryError() | NotADirectoryError() if (
            cause := describe_unreadable_file(url)  # The ssl module's error does not name the file.
        ):
            return cause
        case socket.gaierror():
            return "PostgreSQL's host name is unknown"
        case ssl.SSLCertVerificationError() if error.verify_code in _HOST_MISMATCH_CODES:
            return "PostgreSQL's certificate does not match the host in the URL"
        case ssl.SSLCertVerificationError():
            return (
                f"PostgreSQL's certificate failed verification ({error.verify_message}): check `sslrootcert`"
            )
        case ssl.SSLError():
            return "TLS with PostgreSQL failed: check `sslmode` and the certificates"
        case ConnectionError() if "rejected SSL upgrade" in str(error):
            return "PostgreSQL does not accept TLS, which `sslmode` requires"
        case OSError() if not isinstance(error, TimeoutError):
            return "PostgreSQL cannot be reached: check its host, port and `sslmode`, and that it is running"
        case asyncpg.TargetServerAttributeNotMatched():
            return "PostgreSQL is a standby, and toprank needs the primary"
        case asyncpg.UndefinedObjectError():  # asyncpg sends unknown URL options as server settings.
            return "the URL has an option that is not supported, such as `connect_timeout` or `keepalives`"
        case asyncpg.ProtocolViolationError():  # PgBouncer's SQLSTATE for all of its own errors.
            return (
                "the connection pooler refused the connection: check its log, and the user name, password, "
                "database and options in the URL"
            )
        case asyncpg.ClientConfigurationError() if str(error).startswith("root certificate file"):
            return (
                "`sslmode` verify-ca and verify-full need a CA certificate: add `sslrootcert=FILE`, "
                "or `sslrootcert=system` for a public CA"
            )
        case asyncpg.ClientConfigurationError() if str(error).startswith("`sslmode`"):
            return "`sslmode` must be one of disable, allow, prefer, require, verify-ca and verify-full"
        case ValueError() | OverflowError() | IndexError():
            return (
                "the URL must look like postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
                "with special characters percent-encoded and valid options"
            )
    return (
        describe_outage(error, is_closed=False)
        or f"PostgreSQL refused the connection ({type(error).__name__})"
    )
