"""One connection, on psycopg's libpq layer, whose every wait has an end.

psycopg's cursors wait without limit for a server that is frozen.
"""

import re
import selectors
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import psycopg
from psycopg import pq
from psycopg.abc import ConnDict
from psycopg.conninfo import conninfo_attempts, make_conninfo
from psycopg.pq.abc import PGconn, PGresult

from comporta.errors import StoreUnavailable, StoreUnfit
from comporta.stores.postgres.settings import PostgresSettings

_RECONNECT_AFTER = 0.1  # each attempt costs the server a process
_TICK = 0.1

_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
# libpq gives no code for a failure to connect.
_MISCONFIGURED = re.compile(
    "authentication failed|no password supplied|does not exist|no such (database|user)|pg_hba.conf"
    "|permission denied for|certificate|does not support SSL|invalid .* value"
)
_INSUFFICIENT_PRIVILEGE = b"42501"


class Disconnected(StoreUnavailable):
    """The connection was found closed, or broke."""


class Session:
    """One use of a connection, which may wait for `patience` seconds in all."""

    pgconn: PGconn

    def __init__(self, where: str, patience: float) -> None:
        self.where, self._patience = where, patience

    def wait(self, is_ready: Callable[[float], object]) -> None:
        while True:
            started_at, tick = time.monotonic(), min(max(self._patience, 0), _TICK)
            ready = is_ready(tick)
            # A tick that ran over counts as one: that this process stalled is no fault of the server.
            self._patience -= min(time.monotonic() - started_at, tick)
            if ready:
                return
            if not tick:
                raise StoreUnavailable(f"{self.where} gave no answer in time.")

    def wait_for_socket(self, events: int) -> None:
        selector = _Selector()
        selector.register(self.pgconn.socket, events)
        self.wait(selector.select)

    def run(self, statements: str) -> list[PGresult]:
        """Send statements as one message, and return the results of those that give rows."""
        pgconn = self.pgconn
        results: list[PGresult] = []
        try:
            pgconn.send_query(statements.encode())
            while pgconn.flush():
                self.wait_for_socket(selectors.EVENT_READ | selectors.EVENT_WRITE)
                pgconn.consume_input()
            while True:
                while pgconn.is_busy():
                    self.wait_for_socket(selectors.EVENT_READ)
                    pgconn.consume_input()
                if (result := pgconn.get_result()) is None:
                    return results
                if result.status == pq.ExecStatus.TUPLES_OK:
                    results.append(result)
                elif result.status == pq.ExecStatus.FATAL_ERROR:
                    raise self._explain(result)
        except psycopg.Error as error:
            raise Disconnected(f"{self.where}: {_first_line(error)}") from None

    def _explain(self, result: PGresult) -> StoreUnavailable:
        # The primary message alone, since the details may quote what was stored.
        said = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message
        message = f"{self.where}: {_first_line(said.decode(errors='replace'))}"
        if result.error_field(pq.DiagnosticField.SQLSTATE) == _INSUFFICIENT_PRIVILEGE:
            return StoreUnfit(
                f"{message}. Grant the user CREATE on the database, or name its own schema in ?schema=."
            )
        session_lives = result.error_field(pq.DiagnosticField.SEVERITY_NONLOCALIZED) == b"ERROR"
        return (StoreUnavailable if session_lives else Disconnected)(message)


class Connection:
    """Opens when needed, and closes on any failure, which ends its transaction."""

    def __init__(self, settings: PostgresSettings, greet: Callable[[Session], None]) -> None:
        self._settings, self._where, self._greet = settings, settings.where, greet
        self._lock = threading.Lock()
        self._pgconn: PGconn | None = None
        self._opening: Future[PGconn] | None = None
        self._opener: threading.Thread | None = None
        self._next_attempt_at = 0.0

    @contextmanager
    def session(self, patience: float) -> Iterator[Session]:
        session = Session(self._where, patience)
        session.wait(lambda seconds: self._lock.acquire(timeout=seconds))
        try:
            session.pgconn = self._pgconn or self._open(session)
            yield session
        except BaseException:
            self._drop()
            raise
        finally:
            self._lock.release()

    def begin(self, session: Session, statements: str) -> list[PGresult]:
        """Run statements that commit nothing, on a new connection if the server has closed this one."""
        try:
            return session.run(statements)
        except Disconnected:
            self._drop()
            session.pgconn = self._open(session)
            return session.run(statements)

    def _open(self, session: Session) -> PGconn:
        # In a thread, so that an attempt that outlasts one caller's patience serves the next.
        if self._opening is None or (self._opening.done() and self._opening.exception()):
            self._opening = Future()
            self._opener = threading.Thread(
                target=self._connect, args=(self._opening,), name="comporta-connect", daemon=True
            )
            self._opener.start()
        opening = self._opening
        session.wait(lambda seconds: _is_done(opening, seconds))
        self._opening = None
        self._pgconn = opening.result()
        return self._pgconn

    def _connect(self, opening: Future[PGconn]) -> None:
        time.sleep(max(self._next_attempt_at - time.monotonic(), 0))
        self._next_attempt_at = time.monotonic() + _RECONNECT_AFTER
        try:
            failures: list[StoreUnavailable] = []
            for address in conninfo_attempts(self._settings.parameters):
                try:
                    return opening.set_result(self._connect_to(address))
                except StoreUnavailable as error:
                    failures.append(error)
            opening.set_exception(max(failures, key=lambda each: isinstance(each, StoreUnfit)))
        except Exception as error:
            opening.set_exception(StoreUnavailable(f"{self._where}: {_first_line(error)}"))

    def _connect_to(self, address: ConnDict) -> PGconn:
        session = Session(self._where, self._settings.connect_timeout)
        pgconn = session.pgconn = pq.PGconn.connect_start(make_conninfo("", **address).encode())
        try:
            status: int = pq.PollingStatus.WRITING
            while status != pq.PollingStatus.OK:
                if pgconn.status == pq.ConnStatus.BAD:
                    said = " ".join(pgconn.error_message.decode(errors="replace").split())
                    kind = StoreUnfit if _MISCONFIGURED.search(said) else StoreUnavailable
                    raise kind(f"{self._where}: {said}")
                reading = status == pq.PollingStatus.READING
                session.wait_for_socket(selectors.EVENT_READ if reading else selectors.EVENT_WRITE)
                status = pgconn.connect_poll()
            pgconn.nonblocking = 1
            pgconn.notice_handler = lambda _: None
            self._greet(session)
        except BaseException:
            pgconn.finish()
            raise
        return pgconn

    def _drop(self) -> None:
        if self._pgconn:
            self._pgconn.finish()
            self._pgconn = None

    def close(self) -> None:
        with self._lock:
            if self._opener:
                self._opener.join()
            self._opening = self._opener = None
            self._next_attempt_at = 0.0
            self._drop()


def _is_done(opening: Future[PGconn], within: float) -> bool:
    try:
        opening.exception(within)
    except TimeoutError:
        return False
    return True


def _first_line(said: object) -> str:
    return str(said).partition("\n")[0]
