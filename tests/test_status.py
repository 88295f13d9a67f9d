"""What an operator sees: `status`, the metrics and the log."""

import json
import re
import socket
import subprocess
import time
import urllib.error
import urllib.request
from errno import EACCES, EIO

import pytest

from harness import KIB, fails_with, noise

OTHER_KEY = "YW5vdGhlci1rZXktdGhhdC1pcy1ub3QtcmVhbA=="


def status(host):
    return host.json("status")["mounts"][0]


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as reply:
        return reply.read().decode()


def test_each_mount_counts_its_own_bytes_and_requests(new_host, server, flat):
    flat.put("in", noise(256 * KIB))
    # A second copy that is abandoned may never reach the service.
    host = new_host().configure(speculation=False).start()
    mount, twin = host.mount(flat), host.mount(flat, name="twin")
    before = status(host)["requests"]
    with server.traffic() as traffic:
        (mount / "out").write_bytes((mount / "in").read_bytes()[:1000])
    after = status(host)
    assert (after["health"], after["credential"], after["last_error"]) == ("ok", "key", None)
    assert (after["read_bytes"], after["cache_miss_bytes"], after["written_bytes"]) == (256 * KIB, 256 * KIB, 1000)
    sent = {name: count - before[name] for name, count in after["requests"].items()}
    assert sum(sent[name] for name in ("reads", "writes", "lists", "deletes", "other")) == traffic.total
    assert (sent["reads"], sent["writes"], sent["bytes_up"]) == (traffic.requests["GetBlob"], 1, 1000)
    (twin / "in").read_bytes()
    with server.traffic() as traffic:
        other = host.json("status")["mounts"][1]
    assert (other["cache_hit_bytes"], other["cache_miss_bytes"], traffic.total) == (256 * KIB, 0, 0)
    assert re.search(r"/mnt/twin +256.00 KiB +0 B +100%", host.run("status").stdout)


def test_the_last_error_has_its_path_and_request_id(new_host, flat):
    host, name = new_host(), "d/cold\u202e"
    host.env["LAKEMOUNT_LOG_FORMAT"] = "json"
    flat.put(name, b"data")
    flat.blob(name).set_standard_blob_tier("Archive")
    mount = host.start().mount(flat)
    with fails_with(EIO):
        (mount / name).read_bytes()
    assert not (mount / "absent").exists()
    now = status(host)
    assert (now["health"], now["last_error"]["operation"], now["last_error"]["path"]) == ("ok", "read", name)
    assert re.search(r"read /mnt/data/d/cold\\u\{202e\}: .*archive.*request id \w+", host.run("status").stdout)
    last = [json.loads(line) for line in host.log().splitlines()][-1]
    assert (last["level"], last["mount"], last["path"]) == ("WARN", "/mnt/data", name)
    assert "request id" in last["error"] and "\u202e" not in host.log()


def test_health_follows_the_credential(host, server, flat):
    mount = host.mount(flat, "--freshness", "0s")
    server.set_keys(flat.account, OTHER_KEY)
    with fails_with(EACCES):
        (mount / "f").stat()
    assert status(host)["health"] == "refused" and "lakemount doctor" in host.run("status").stdout
    host.secret("test", flat.account.name, OTHER_KEY)
    assert not (mount / "f").exists() and status(host)["health"] == "ok"


def test_a_sas_shows_when_it_ends(host, flat):
    host.mount(flat, config={flat.sas_setting: host.secret("kv", "sas", flat.sas())})
    assert status(host)["credential_expires"] == pytest.approx(time.time() + 7200, abs=60)
    assert "sas until 2" in host.run("status").stdout


def test_watch_shows_rates_outlasts_a_restart_and_ends_with_its_reader(host, flat):
    host.mount(flat)
    command = host.command("status", "--watch", "0.1")
    with subprocess.Popen(command, env=host.env, stdout=subprocess.PIPE, text=True) as watch:
        assert any("0 B/s" in line for line in watch.stdout)
        host.stop()
        assert any("not running" in line for line in watch.stdout)
        host.start()
        assert any("/mnt/data" in line for line in watch.stdout)
        watch.stdout.close()
        assert watch.wait(10) == 0


def test_metrics_are_off_until_asked_for_and_then_on_loopback(host, new_host, flat):
    assert host.json("status")["metrics"] is None
    host = new_host().configure(metrics=0).start()
    url = host.json("status")["metrics"]
    port = int(re.fullmatch(r"http://127\.0\.0\.1:(\d+)/metrics", url)[1])
    (host.mount(flat, name='a"b') / "private").write_bytes(b"12345")
    with socket.create_connection(("127.0.0.1", port)):
        text = fetch(url)
    assert 'lakemount_written_bytes_total{mount="/mnt/a\\"b"} 5\n' in text and "private" not in text
    assert 'lakemount_requests_total{mount="/mnt/a\\"b",class="write"} 1\n' in text
    named = re.findall(r"^# TYPE (\w+) (?:gauge|counter)$", text, re.MULTILINE)
    assert len(set(named)) == len(named) and set(re.findall(r"^\w+", text, re.MULTILINE)) <= set(named)
    with pytest.raises(urllib.error.HTTPError, match="404"):
        fetch(url.removesuffix("metrics"))
    second = new_host().configure(metrics=port).start()
    assert "another address" in second.run("status").stdout and second.mount(flat).path.is_mount()
