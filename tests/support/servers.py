"""Private Redis and PostgreSQL servers on loopback."""

import os
import pwd
import shutil
import signal
import uuid
from pathlib import Path
from typing import Any

import psycopg
import redis

from .private_server import PrivateServer


class RedisServer(PrivateServer):
    """It saves nothing, so it comes back from a restart empty."""

    abrupt_signal = signal.SIGKILL
    ready_message = "Ready to accept connections"

    def __init__(self, *, tls: bool = False) -> None:
        super().__init__()
        self.tls = tls

    @classmethod
    def available(cls, *, tls: bool = False) -> bool:
        return bool(shutil.which("redis-server") and (not tls or shutil.which("openssl")))

    @property
    def url(self) -> str:
        address = f"127.0.0.1:{self.port}/0"
        if self.tls:
            return f"rediss://{address}?ssl_cert_reqs=required&ssl_ca_certs={self.certificate}"
        return f"redis://{address}"

    @property
    def certificate(self) -> Path:
        return self.folder / "certificate.pem"

    def flush(self) -> None:
        with redis.Redis.from_url(self.url) as client:
            client.flushall()

    def _prepare(self) -> None:
        if self.tls:
            self._run(
                *("openssl", "req", "-x509", "-nodes", "-days", "2", "-subj", "/CN=localhost"),
                *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"),
                *("-addext", "subjectAltName=IP:127.0.0.1,DNS:localhost"),
                *("-keyout", "key.pem", "-out", self.certificate),
            )

    def _command(self) -> list[str]:
        settings: dict[str, object] = {"bind": "127.0.0.1", "port": self.port, "save": ""}
        if self.tls:
            settings |= {
                "port": 0,
                "tls-port": self.port,
                "tls-cert-file": self.certificate,
                "tls-key-file": "key.pem",
                "tls-auth-clients": "no",
            }
        flags = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
        return ["redis-server", *flags]


class PostgresServer(PrivateServer):
    """Commits survive a restart either way; `durable` makes them cost what they do in earnest."""

    # Unlike SIGKILL this takes the backends along and frees shared memory. It still skips the
    # checkpoint, so the next start is a crash recovery.
    abrupt_signal = signal.SIGQUIT
    ready_message = "database system is ready to accept connections"

    def __init__(self, *, durable: bool = False) -> None:
        super().__init__()
        self.durable = durable

    @classmethod
    def available(cls) -> bool:
        return _postgres_programs() is not None

    @property
    def url(self) -> str:
        return self._url("postgres")

    def new_database(self, like: str = "template1") -> str:
        """Create a database, empty or a copy of the one at the URL `like`, and return its URL."""
        name = f"test_{uuid.uuid4().hex}"
        # From version 15 the default is to copy page by page, which takes nearly twice the CPU.
        has_strategies = float((self.folder / "data/PG_VERSION").read_text()) >= 15
        strategy = "STRATEGY FILE_COPY" if has_strategies else ""
        self._execute(f"CREATE DATABASE {name} TEMPLATE {like.rpartition('/')[2]} {strategy}")
        return self._url(name)

    def drop_database(self, url: str) -> None:
        """Free the 7 MB that a database takes, even while something is connected to it."""
        self._execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def start(self) -> None:
        super().start()
        if self.durable:
            # The view in this database covers all the others, which stay empty.
            self._execute("CREATE EXTENSION IF NOT EXISTS pg_stat_statements")

    def _url(self, database: str) -> str:
        return f"postgresql+psycopg://postgres@127.0.0.1:{self.port}/{database}"

    def _execute(self, statement: str) -> None:
        with psycopg.connect(self.url.replace("+psycopg", ""), autocommit=True) as connection:
            connection.execute(statement)

    def _identity(self) -> dict[str, Any]:
        if os.geteuid() != 0:
            return {}
        # PostgreSQL refuses to run as root.
        user = pwd.getpwnam("postgres")
        return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}

    def _prepare(self) -> None:
        if identity := self._identity():
            os.chown(self.folder, identity["user"], identity["group"])
        self._run(
            self._program("initdb"),
            *("--pgdata=data", "--username=postgres", "--auth=trust"),
            *("--encoding=UTF8", "--locale=C", "--no-sync"),
        )

    def _command(self) -> list[str]:
        settings: dict[str, object] = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            "max_connections": 300,
        }
        if self.durable:
            settings |= {"shared_preload_libraries": "pg_stat_statements"}
        else:
            # synchronous_commit stays on: without it an abrupt stop loses the last commits.
            settings |= {"fsync": "off", "full_page_writes": "off", "shared_buffers": "32MB"}
        flags = [f"--{name}={value}" for name, value in settings.items()]
        return [self._program("postgres"), "-D", "data", *flags]

    def _program(self, name: str) -> str:
        programs = _postgres_programs()
        if programs is None:
            raise RuntimeError("PostgreSQL is not installed.")
        return str(programs / name)


def _postgres_programs() -> Path | None:
    """The newest of Debian's, which are not on PATH, else those on PATH."""
    if debian := list(Path("/usr/lib/postgresql").glob("*/bin/initdb")):
        return max(debian, key=lambda path: float(path.parts[-3])).parent
    on_path = shutil.which("initdb")
    return Path(on_path).resolve().parent if on_path else None
