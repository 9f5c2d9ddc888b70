"""PostgreSQL and PgBouncer, as processes on free loopback ports."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg

from tests.support.processes import Server, free_port, program

PASSWORD = "not-for-the-log"
# Both refuse to run as root.
_UNPRIVILEGED = {"user": "nobody", "group": "nogroup", "extra_groups": []} if os.getuid() == 0 else {}
_ACCESS = "host all,replication admin 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"


def _postgres_program(name):
    """Debian keeps the server's programs off the path."""
    found = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), key=lambda path: float(path.parts[-3]))
    return found[-1] if found else program(name)


class _Unprivileged(Server):
    """In a folder of its own, since only their owner can enter pytest's."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="comporta-postgres-"))
        if _UNPRIVILEGED:
            shutil.chown(self.folder, _UNPRIVILEGED["user"])
        super().__init__([], free_port(), self.folder / "server.log", cwd=self.folder, **_UNPRIVILEGED)
        self.url = f"postgresql://api:{PASSWORD}@127.0.0.1:{self.port}/api"

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder)


class Postgres(_Unprivileged):
    """Its `url` names it as a store, for a user that owns a database and is no superuser."""

    ready_line = "database system is ready to accept"

    def __init__(self, *settings, standby_of=None):
        super().__init__()
        self.data, self._primary = self.folder / "data", standby_of
        settings = ("listen_addresses=127.0.0.1", "unix_socket_directories=", *settings)
        self.command = [str(_postgres_program("postgres")), "-D", str(self.data), "-p", str(self.port)]
        self.command += [f"--{setting}" for setting in settings]

    def __enter__(self):
        if self._primary:
            source = f"host=127.0.0.1 port={self._primary.port} user=admin"
            self._run("pg_basebackup", "-d", source, "--write-recovery-conf", "--checkpoint=fast")
            return self.start()
        self._run("initdb", "--username=admin", "--auth=trust", "--encoding=UTF8", "--locale=C")
        (self.data / "pg_hba.conf").write_text(_ACCESS)
        self.start()
        self.sql(f"CREATE USER api PASSWORD '{PASSWORD}'", "postgres")
        self.sql("CREATE DATABASE api OWNER api", "postgres")
        return self

    def _run(self, name, *options):
        command = [_postgres_program(name), "-D", self.data, "--no-sync", *options]
        done = subprocess.run(command, capture_output=True, text=True, cwd=self.folder, **_UNPRIVILEGED)
        assert done.returncode == 0, done.stderr

    def connect(self, database="api"):
        """As the superuser."""
        return psycopg.connect(
            host="127.0.0.1", port=self.port, user="admin", dbname=database, autocommit=True
        )

    def sql(self, statement, database="api"):
        with self.connect(database) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def configure(self, setting, value):
        self.sql(f"ALTER SYSTEM SET {setting} = '{value}'")
        self.process.send_signal(signal.SIGHUP)

    def serve_tls(self):
        """Returns the certificate, which it signs itself."""
        options = "-x509 -newkey rsa:2048 -nodes -subj /CN=127.0.0.1 -keyout server.key -out server.crt"
        command = [program("openssl"), "req", *options.split()]
        subprocess.run(command, capture_output=True, check=True, cwd=self.data, **_UNPRIVILEGED)
        self.stop()
        self.command.append("--ssl=on")
        self.start()
        return self.data / "server.crt"

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        self.process.wait()

    def kill(self):
        """As a crash: what was not yet written out is lost."""
        self.process.send_signal(signal.SIGQUIT)  # unlike SIGKILL, it frees the shared memory
        self.process.wait()

    @contextmanager
    def frozen(self):
        with super().frozen():
            backends = psutil.Process(self.process.pid).children()
            _signal_each(backends, signal.SIGSTOP)
            try:
                yield
            finally:
                _signal_each(backends, signal.SIGCONT)


def _signal_each(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class PgBouncer(_Unprivileged):
    """In transaction mode, with so few connections that its clients keep changing theirs."""

    ready_line = "process up"

    def __init__(self, postgres):
        super().__init__()
        (self.folder / "users").write_text(f'"api" "{PASSWORD}"\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\napi = host=127.0.0.1 port={postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users\n"
            "pool_mode = transaction\ndefault_pool_size = 4\nserver_round_robin = 1\n"
            "server_login_retry = 1\n"
        )
        self.command = [program("pgbouncer"), "pgbouncer.ini"]
