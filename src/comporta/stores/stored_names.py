"""The name of everything in a store. These names are the stored format, so changing one needs a migration.

Each name starts with a partition, such as `{a3f}`. On a Redis Cluster, that keeps one account's names on
one shard. A name with a slash belongs to the collection that ends at its first slash.

A *subject* is the start of the names of one caller's counters. For example, the account acme has the
subject `{a3e}account:acme:live:`, and its use of the quota "tokens" on one day is the counter
`{a3e}account:acme:live:tokens:quota:2030-01-15`.
"""

import re
from datetime import date
from functools import lru_cache
from hashlib import blake2b
from urllib.parse import quote, unquote
from zlib import crc32

from comporta.stores.operations import UNBOUNDED

SHARED = "{000}"  # the partition of all that belongs to no account
PARTITION_LENGTH = len(SHARED)


def partition_of(text: str) -> str:
    return f"{{{crc32(text.encode()) & 0xFFF:03x}}}"


def digest_of(text: str) -> str:
    """Stands for a value that a caller chose, so that a name holds none of its text and stays short."""
    return blake2b(text.encode(errors="surrogatepass"), digest_size=12).hexdigest()


def countdown(at: float) -> str:
    """A number that falls as `at` rises. Names that start with it are listed with the newest first."""
    return f"{UNBOUNDED - int(at * 1e6):016d}"


def ping_name(beside: str) -> str:
    """A record that never exists. Reading it shows whether the shard of the name `beside` answers."""
    return beside[:PARTITION_LENGTH] + "ping"


# The store as a whole

FORMAT_RECORD = SHARED + "format"  # only Redis keeps its format in a record
EXPIRY_SCAN_LEASE = SHARED + "expiry-scan"  # held by the worker whose `TtlRemover` is scanning Redis
ZONE_RECORD = SHARED + "timezone"
QUOTA_INDEX = SHARED + "quotas/"
ACCOUNT_INDEX = SHARED + "accounts/"
DELETED_ACCOUNTS = SHARED + "deleted/"
ADMIN_TOKENS = SHARED + "tokens/"
IP_BLOCKS = SHARED + "blocks/"
LIFTED_IP_BLOCKS = SHARED + "lifted/"
AUDIT_LOG = SHARED + "audit/"


def audit_mark(account: str) -> str:
    """The suffix of the names of an account's audit entries, so that a list of names shows which to read."""
    return f".{crc32(account.encode(errors='replace')):08x}"


# An account

_needs_no_escape = re.compile(r"[A-Za-z0-9_.~@-]*").fullmatch
_HOME = re.compile(r"\{...\}account:([^:]*):")


def home_of(account: str) -> str:
    """The start of every name that belongs to an account."""
    escaped = account if _needs_no_escape(account) else quote(account, safe="@", errors="surrogatepass")
    return f"{partition_of(escaped)}account:{escaped}:"


def split_name(name: str) -> tuple[str | None, str]:
    """The account that a name belongs to, and the rest of the name. None and "" if it has no account."""
    home = _HOME.match(name)
    return (unquote(home[1], errors="surrogatepass"), name[home.end() :]) if home else (None, "")


def account_record_name(account: str) -> str:
    return home_of(account) + "record"


def revision_name(account: str) -> str:
    """A counter that moves with each change to the account or to its API keys."""
    return home_of(account) + "revision"


def api_keys_collection(account: str) -> str:
    return home_of(account) + "keys/"


def pointer_name(api_key_id: str) -> str:
    """A record that holds the name of an API key's account. The id `key_a3f...` has the partition `{a3f}`."""
    return f"{{{api_key_id[4:7]}}}{api_key_id}"


def last_used_name(account: str, api_key_id: str) -> str:
    """A record that holds the second at which an API key was last noted to be in use."""
    return f"{home_of(account)}used:{api_key_id}"


def stated_plan_name(account: str) -> str:
    """A record whose tag is the plan that the application last stated. A decision can expect that tag."""
    return home_of(account) + "stated:plan"


def stated_overrides_name(account: str) -> str:
    return home_of(account) + "stated:overrides"


def recount_mark_name(account: str) -> str:
    """A record that says that an import has yet to count the account's months again."""
    return home_of(account) + "recount"


# Subjects

HELD = ":held"  # follows a counter's name, to name the leases of the requests that are running
ACTIONS_SUBJECT = SHARED + "actions:"  # for the refusals of actions that run for no account


def account_subject(account: str, sandbox: bool = False) -> str:
    return home_of(account) + ("sandbox:" if sandbox else "live:")


def origin_subject(group: str) -> str:
    """`group` is an IPv4 address, or the network that an IPv6 address is counted with."""
    return f"{partition_of(group)}origin:{group}:"


def anonymous_subject(of_origin: str) -> str:
    """For a caller that has a plan and no account. `of_origin` is the subject of that caller's origin."""
    return of_origin + "anonymous:"


def subject_within(own_subject: str, values: object) -> str:
    """For a limit that splits a caller's count by some values, such as its user."""
    return f"{own_subject}{digest_of(ascii(values))}:"


def subject_across_accounts(environment: str, values: object) -> str:
    """For a limit that counts by some values, such as an email address, whoever the caller is."""
    digest = digest_of(ascii(values))
    return f"{partition_of(digest)}{environment}:{digest}:"


@lru_cache(maxsize=32_768)
def call_subject(text: str) -> str:
    """For the subject that a plain call such as `gate.take` was given."""
    digest = digest_of(str(text))
    return f"{partition_of(digest)}call:{digest}:"


# Bills. `billing/days.py` adds the labels of days and months to a quota's counters.


def quota_counters_of(subject: str, quota: str) -> str:
    """The start of the names of a quota's counters."""
    return f"{subject}{quota}:quota:"


def ledgers_name(subject: str) -> str:
    return subject + "books"


def last_overage_name(subject: str) -> str:
    """A counter that holds the last day, as an ordinal, on which any plan of the account had overage."""
    return subject + "last-overage"


def credit_receipt_name(subject: str, credit_id: str) -> str:
    """A permanent record that says that this credit was added."""
    return f"{subject}credit:{digest_of(credit_id)}"


def use_receipt_name(subject: str, use_id: str) -> str:
    """A record that says that this use was written, so that it is never written twice."""
    return f"{subject}spent:{use_id}"


def usage_records_of(subject: str, day: date) -> str:
    return f"{subject}charges:{day.isoformat()}/"


# Idempotency keys


def claim_name(subject: str, key: str, user: object = None) -> str:
    """Two users of one account may send the same idempotency key, and each has its own claim."""
    return f"{subject}claim:{digest_of(key if user is None else f'{user}{chr(0)}{key}')}"


def claim_lease_name(claim: str) -> str:
    """The request that has claimed an idempotency key holds this lease while it runs."""
    return claim + ":lease"


def stored_responses_of(subject: str) -> str:
    return subject + "responses/"


def shelved_bytes_name(subject: str) -> str:
    """A counter of the bytes of all responses that the subject has ever stored."""
    return subject + "shelved"


def shelf_marks_of(subject: str) -> str:
    """A collection that tells which stored responses to delete first. See `engine/idempotency/shelf.py`."""
    return subject + "marks/"


# Alerts

ALERT_EVENT = SHARED + "alert:"  # the event's id follows
ALERTS_NEWEST_FIRST = SHARED + "alerts/"
ALERT_ENDPOINT_GONE = SHARED + "alert-endpoint-gone:"  # the endpoint's name follows


def alert_queue_of(endpoint: str) -> str:
    return f"{SHARED}alert-queue:{endpoint}/"


# Monitoring. A worker collects counts in memory, and a *flush* writes them to the store. All these names are
# in one partition, so that a flush is one atomic change.

NOTICES = SHARED + "notices/"  # what workers have found wrong with the set-up
NEAREST_RECORD = SHARED + "nearest"  # the accounts that were seen near a limit
METRIC_INDEX = SHARED + "series/"
METRIC_TOTAL = SHARED + "total:"  # the labels follow
FLUSH_RECEIPT = SHARED + "flushed:"  # a worker's random id follows


def traffic_counter_name(subject: str, seconds: int, starts_at: int, outcome: str) -> str:
    """A counter of the requests in the `seconds` from `starts_at`. An empty subject means all traffic."""
    return f"{SHARED}traffic:{subject[PARTITION_LENGTH:]}{seconds}:{starts_at}:{outcome}"


def packed_counts_name(table: str, seconds: int, starts_at: int, shard: int) -> str:
    """A record that holds many counts. `monitoring/packed.py` explains its tables and shards."""
    return f"{SHARED}{table}:{seconds}:{starts_at}:{shard}"


# Telling what a name is


def belongs_to_account(name: str) -> bool:
    """Whether `split_name` would find an account. This is much faster."""
    return name.startswith("account:", PARTITION_LENGTH)


def is_api_key_record(name: str) -> bool:
    return split_name(name)[1].startswith("keys/")


def is_quota_counter(name: str) -> bool:
    return ":quota:" in split_name(name)[1]


def is_last_use_record(name: str) -> bool:
    account, _ = split_name(name)
    return account is not None and name.startswith(last_used_name(account, ""))


def is_cap_counter(name: str) -> bool:
    """Whether `name` counts for an API key's cap on a quota. `Limit.counter` makes that part of it."""
    return re.fullmatch(r"\w+:[0-9a-f]+:cap\.[^:]+:use:[^:]+", split_name(name)[1]) is not None


def is_account_record(name: str) -> bool:
    """Whether `name` is one that `account_record_name` returns."""
    # `endswith` rules out most names much faster than `split_name` can.
    return name.endswith(":record") and split_name(name)[1] == "record"


def is_ledgers_record(name: str) -> bool:
    # `endswith` rules out most names much faster than `split_name` can.
    return name.endswith(":books") and split_name(name)[1] in ("live:books", "sandbox:books")


def subject_of_ledgers(name: str) -> str:
    return name.removesuffix(ledgers_name(""))
