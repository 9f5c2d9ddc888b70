"""What workers have noticed about how they are deployed, kept in the store so that the console can say it."""

from msgspec import Struct, json

from comporta.accounts.registry import encode
from comporta.engine.origin.addresses import NOTICE_AGAIN_AFTER, ProxyNotice
from comporta.operations import SHARED, Change, Operation, Put, new_tag
from comporta.stores import Store

# Workers repeat a notice while its cause lasts, so one that is mended goes by itself.
KEPT_FOR = 6 * NOTICE_AGAIN_AFTER
# One record for each kind. Callers can provoke a notice of a public proxy, and must not push out the other.
_RECORDS = {True: SHARED + "notice:internal_proxy", False: SHARED + "notice:public_proxy"}


class Notice(Struct):
    message: str
    seen_at: int


def read_notices(store: Store) -> list[Notice]:
    stored = (json.decode(value, type=Notice) for value in store.values(list(_RECORDS.values())))
    return [notice for notice in stored if store.now() < notice.seen_at + KEPT_FOR]


class Notices:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._unsent: dict[str, Notice] = {}

    def add(self, notice: ProxyNotice) -> None:
        self._unsent[_RECORDS[notice.internal]] = Notice(notice.message, int(self._store.now()))

    def send(self) -> None:
        """A housekeeping job. If the store cannot answer, the notices are kept and it raises."""
        if unsent := self._unsent.copy():
            writes: list[Operation] = [
                Put(name, None, new_tag(), encode(notice), notice.seen_at + KEPT_FOR)
                for name, notice in unsent.items()
            ]
            self._store.apply(Change(writes))
            for name in unsent:
                self._unsent.pop(name, None)
