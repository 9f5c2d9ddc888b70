"""Which Redis is accepted, and what is said about one that is not."""

import asyncio
import re
from urllib.parse import quote, urlencode

import pytest
from redis import Redis

from comporta import Gate, StoreUnavailable, StoreUnfit
from comporta.stores import open_store
from comporta.stores.base import PING
from comporta.stores.operations import Advance, Change, Lease, Put
from tests.support.fleet import (
    PASSWORD,
    RESTRICTED_RIGHTS,
    SENTINEL_PASSWORD,
    SecureServer,
    make_certificate,
    redis_client,
)
from tests.support.processes import comporta_command, eventually, redis_server


def refusal(url):
    with pytest.raises(StoreUnfit) as refused:
        Gate(store=url)
    return str(refused.value)


@pytest.mark.parametrize("policy", ["allkeys-lru", "allkeys-random"])
def test_an_evicting_redis_is_refused_with_the_setting_to_change(own_redis, policy):
    redis_client(own_redis).config_set("maxmemory-policy", policy)
    assert "Set `maxmemory-policy noeviction`" in refusal(own_redis.url)


def test_one_evicting_shard_is_enough(cluster, cleanup):
    cleanup.callback(cluster.shards[2].client.config_set, "maxmemory-policy", "noeviction")
    cluster.shards[2].client.config_set("maxmemory-policy", "allkeys-lru")
    assert f":{cluster.shards[2].port} may evict" in refusal(cluster.url)


def test_a_redis_that_begins_to_evict_is_refused_until_it_is_mended(own_redis, opened):
    store, client = opened(own_redis.url), redis_client(own_redis)
    store.apply(PING)
    client.config_set("maxmemory-policy", "allkeys-lru")
    for attempt in (store.tend, lambda: store.apply(PING)):
        with pytest.raises(StoreUnfit, match="may evict"):
            attempt()
    client.config_set("maxmemory-policy", "noeviction")
    store.tend()
    assert store.apply(PING).applied


def test_a_user_with_the_documented_rights_can_do_everything(own_redis):
    redis_client(own_redis).execute_command("ACL", "SETUSER", "comporta", "on", ">word", *RESTRICTED_RIGHTS)
    with Gate(store=own_redis.url.replace("//", "//comporta:word@") + "/3") as gate:
        gate.keys.create(gate.accounts.create("acme").name)
        assert [gate.take("1/day").allowed for _ in range(2)] == [True, False]
        assert any(entry.name.endswith("accounts/acme") for entry in gate.store.dump())
    assert list(redis_client(own_redis).info("keyspace")) == ["db3"]


@pytest.mark.parametrize(
    ("withheld", "says"),
    [
        ("-@scripting", "cannot run Comporta's script"),
        ("-evalsha", "script needs.*: EVALSHA"),
        ("-zadd -unlink", "script needs.*: UNLINK, ZADD"),
        ("resetkeys ~other:*", "the store's prefix: MGET"),
        ("-time", "does not tell its time"),
    ],
)
def test_a_user_who_lacks_a_right_is_told_which(redis_url, withheld, says):
    rights = ["reset", "on", ">word", *RESTRICTED_RIGHTS, *withheld.split()]
    Redis.from_url(redis_url).execute_command("ACL", "SETUSER", "lacking", *rights)
    assert re.search(says, refusal(redis_url.replace("//", "//lacking:word@")))


def test_a_server_that_lacks_a_command_is_refused(tmp_path):
    with redis_server(tmp_path, "--rename-command", "HSETNX", "") as server:
        assert refusal(server.url).endswith(": HSETNX.")


def test_a_missing_password_or_database_is_refused(own_redis):
    assert "refused the database number" in refusal(own_redis.url + "/99")
    assert "refused the credentials" in refusal(own_redis.url.replace("//", "//:needless@"))
    redis_client(own_redis).config_set("requirepass", "word")
    assert "refused the credentials" in refusal(own_redis.url)


def test_a_connection_that_the_server_closed_costs_no_change(own_redis, opened):
    store, client = opened(own_redis.url), redis_client(own_redis)
    step = Change([Advance("{abc}a", 0, 1)])

    async def before_and_after():
        for _ in range(2):
            yield (await store.submit(step)).seen + store.apply(step).seen
            assert client.client_kill_filter(_type="normal", skipme=True) == 2
            await asyncio.sleep(0.01)

    async def collect():
        return [each async for each in before_and_after()]

    assert asyncio.run(collect()) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("kind", ["redis", "cluster", "sentinels"])
def test_many_changes_are_each_carried_out_once_and_answered_in_order(kind, empty_store, opened):
    store = opened(empty_store(kind))
    store.check()
    own = [Advance(f"{{{number % 50:03x}}}own", 0, 1) for number in range(600)]
    replies = store.apply_each([Change([each]) for each in own])
    assert [reply.seen for reply in replies] == [[number // 50] for number in range(600)]
    replies = store.apply_each([Change([each, Advance("{fff}shared", 0, 1, 7)]) for each in own[:50]])
    assert sum(reply.applied for reply in replies) == 7
    totals = store.apply_each([Change([Advance(each.name)]) for each in own[:50]])
    assert sum(reply.seen[0] for reply in totals) == 607
    assert store.apply_each([]) == []


@pytest.mark.parametrize("kind", ["redis", "cluster"])
def test_a_lease_counts_the_counter_beside_it_that_no_operation_names(kind, empty_store, opened):
    store = opened(empty_store(kind))
    store.check()
    store.apply(Change([Advance("{abc}used", 0, 4)]))
    leases = [Lease("{abc}held", owner, 1, 5, store.now() + 60, "{abc}used") for owner in "ab"]
    assert [store.apply(Change([lease])).applied for lease in leases] == [True, False]


def test_a_lease_counts_the_counter_as_it_was_before_the_lead_moved_it(empty_store, opened):
    store = opened(empty_store("redis"))
    operations = [Advance("{abc}used", 0, 4), Lease("{abc}held", "a", 2, 5, store.now() + 60, "{abc}used")]
    assert [store.apply(Change(operations, lead=1)).applied for _ in range(2)] == [True, False]


def test_on_a_cluster_that_user_also_reads_the_slots(cluster):
    for shard in cluster.shards:
        shard.ask("ACL", "SETUSER", "comporta", "on", ">" + PASSWORD, *RESTRICTED_RIGHTS, "+cluster|slots")
    with Gate(store=cluster.url.replace("//:", "//comporta:")) as gate:
        assert gate.keys.create(gate.accounts.create("acme").name).api_key in gate.keys.find()


@pytest.mark.parametrize("kind", ["redis", "cluster", "sentinels"])
def test_a_newer_format_is_refused(kind, empty_store, opened):
    store = opened(url := empty_store(kind))
    store.check()
    assert store.apply(Change([Put("{000}format", "format", "format", "4")])).seen == [["format", "3"]]
    assert "has format 4, and this Comporta reads up to 3" in refusal(url)


def test_a_worker_that_began_while_redis_was_away_decides_nothing_in_a_newer_format(empty_store, opened):
    opened(url := empty_store("redis")).apply(Change([Put("{000}format", None, "format", "4")]))
    with pytest.raises(StoreUnfit, match="format 4"):
        opened(url).apply(PING)


def test_accounts_need_an_append_only_file_or_a_replica_or_consent(tmp_path, cleanup):
    primary = cleanup.enter_context(
        redis_server(tmp_path, "--appendonly", "no", "--repl-diskless-sync-delay", "0")
    )
    gate = cleanup.enter_context(Gate(store=primary.url))
    volatile = cleanup.enter_context(Gate(store=primary.url + "?volatile=true"))
    assert gate.take("1/day").allowed
    volatile.accounts.create("acme")
    for write, account in ((gate.accounts.create, "globex"), (gate.keys.create, "acme")):
        with pytest.raises(StoreUnfit, match=r"appendonly yes.*\?volatile=true"):
            write(account)
    assert list(gate.keys.find()) == []

    (tmp_path / "replica").mkdir()
    cleanup.enter_context(redis_server(tmp_path / "replica", "--replicaof", "127.0.0.1", primary.port))
    eventually(lambda: redis_client(primary).info()["connected_slaves"])
    assert [gate.keys.create("acme").api_key] == list(gate.keys.find())


@pytest.mark.parametrize("kind", ["cluster", "sentinels"])
def test_a_wrong_password_is_refused_and_not_repeated(kind, empty_store):
    message = refusal(empty_store(kind).replace(quote(PASSWORD, safe=""), "mistaken"))
    assert "refused the credentials" in message
    assert "mistaken" not in message


def test_a_wrong_sentinel_password_or_name_is_refused(sentinels):
    password = urlencode({"sentinel_password": SENTINEL_PASSWORD})
    assert "refused the credentials" in refusal(sentinels.url.replace(password, "sentinel_password=x"))
    assert "knows no primary" in refusal(sentinels.url.replace("/main?", "/other?"))


@pytest.mark.parametrize("kind", ["cluster", "sentinels"])
def test_an_unknown_certificate_is_refused(kind, empty_store):
    assert "not trusted" in refusal(re.sub("ssl_ca_certs=[^&]*&", "", empty_store(kind)))


def test_a_certificate_must_name_the_host_unless_the_url_says_otherwise(tmp_path, opened):
    tls = make_certificate(tmp_path, "DNS:redis.test")
    with SecureServer(tmp_path, tls) as server:
        url = f"rediss://:{quote(PASSWORD, safe='')}@127.0.0.1:{server.port}?{urlencode(tls)}"
        assert "not trusted: IP address mismatch" in refusal(url)
        assert opened(url + "&ssl_check_hostname=false").apply(Change([Advance("{abc}a", 0, 1)])).applied


def test_a_plain_redis_is_not_taken_for_a_cluster_or_a_sentinel(redis_url):
    assert "as a node of a Cluster" in refusal(redis_url.replace("redis:", "redis+cluster:"))
    assert "as a sentinel" in refusal(redis_url.replace("redis:", "redis+sentinel:") + "/main")


def test_a_node_of_a_cluster_is_not_taken_for_a_plain_redis(cluster):
    assert "redis+cluster://" in refusal(
        re.sub(r",[\d.:]+", "", cluster.url.replace("+cluster", ""), count=1)
    )


@pytest.mark.parametrize(
    ("url", "says"),
    [
        ("redis://:hunter2@127.0.0.1:port", "bad port"),
        ("redis://:hunter2@127.0.0.1?volatile=yes", "volatile=true or volatile=false"),
        ("redis://:hunter2@127.0.0.1?timeout=1", "only these options"),
        ("redis://:hunter2@127.0.0.1?ssl_cert_reqs=none", "must start with rediss"),
        ("rediss://:hunter2@127.0.0.1?ssl_cert_reqs=maybe", "ssl_cert_reqs=required"),
        ("rediss://:hunter2@127.0.0.1?ssl_ca_certs=missing.pem", "ssl_ca_certs that is not a file"),
        ("redis://:hunter2@127.0.0.1:1,127.0.0.1:2", "several hosts"),
        ("redis+cluster://:hunter2@127.0.0.1/1", "cannot name a database"),
        ("redis+sentinel://:hunter2@127.0.0.1", "primary's name"),
        ("redis://:hunter2@127.0.0.1?prefix={a}", "braces"),
        ("mysql://:hunter2@127.0.0.1", "must be sqlite"),
    ],
)
def test_a_bad_url_says_what_is_wrong_and_hides_the_password(url, says):
    with pytest.raises(StoreUnfit, match=says) as refused:
        open_store(url)
    assert "hunter2" not in str(refused.value)


def test_the_gateway_does_not_start_on_an_unfit_redis(own_redis, tmp_path):
    redis_client(own_redis).config_set("maxmemory-policy", "allkeys-lru")
    (tmp_path / "comporta.toml").write_text("")
    serve = f"serve --upstream http://127.0.0.1:{own_redis.port} --port {own_redis.port}"
    done = comporta_command(*serve.split(), "--store", own_redis.url, cwd=tmp_path, check=False)
    assert done.returncode == 1
    assert "noeviction" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_change_that_was_given_up_on_is_not_carried_out_by_a_redis_that_thaws(own_redis, opened):
    store = opened(own_redis.url)
    store.check()
    with own_redis.frozen():
        for _ in range(2):  # the second wait takes the first change well past its time
            with pytest.raises(StoreUnavailable):
                store.apply(Change([Advance("{abc}a", 0, 1)]))
    assert store.apply(Change([Advance("{abc}a")])).seen == [0]
