"""Read-only S3 sources, against moto with its signature checks on."""

import contextlib
import errno
import os
import subprocess

import pytest

from harness import MIB, fails_with, noise, tree
from harness.link import Link
from harness.support import TOOLS, install
from signing_in import options

FILES = {"Alcaldía/a b+c%41.csv": b"odd", "large": noise(20 * MIB), "empty": b""} | {
    f"many/{number}": b"x" for number in range(30)
}
# Runs in moto's own environment. It fills a bucket, and prints its address and a pair of keys.
SERVE = """
import json, sys, urllib.request
import boto3
from moto.server import ThreadedMotoServer

server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
session = boto3.Session("set-up", "set-up", region_name="us-east-1")
s3, iam = session.client("s3", endpoint_url=url), session.client("iam", endpoint_url=url)
s3.create_bucket(Bucket="bucket")
for number, name in enumerate(sys.argv[1:]):
    s3.put_object(Bucket="bucket", Key=name, Body=open(str(number), "rb").read())
iam.create_user(UserName="reader")
policy = {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": "s3:*", "Resource": "*"}]}
iam.put_user_policy(UserName="reader", PolicyName="all", PolicyDocument=json.dumps(policy))
key = iam.create_access_key(UserName="reader")["AccessKey"]
urllib.request.urlopen(urllib.request.Request(f"{url}/moto-api/reset-auth", b"0", {"content-type": "text/plain"}))
print(url, key["AccessKeyId"], key["SecretAccessKey"], flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """The settings that reach a bucket with FILES under `in/`, among names that are no paths."""
    venv, folder = TOOLS / "moto", tmp_path_factory.mktemp("s3")
    install("need_environment moto tests/suites/moto-requirements.txt")
    objects = {f"in/{name}": data for name, data in FILES.items()} | {"in/": b"", "in/marked/": b"", "out": b"x"}
    objects |= {"in/many//odd": b"x", "in/many/../odd": b"x"}
    for number, data in enumerate(objects.values()):
        (folder / str(number)).write_bytes(data)
    command, env = (
        [venv / "bin" / "python", "-c", SERVE, *objects],
        {"AWS_EC2_METADATA_DISABLED": "true", "HOME": str(folder)},
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": (folder / "log").open("w")}
    with subprocess.Popen(command, cwd=folder, env=env, text=True, **pipes) as server:
        words = server.stdout.readline().split()
        assert words, (folder / "log").read_text()
        yield dict(zip(["fs.s3a.endpoint", "fs.s3a.access.key", "fs.s3a.secret.key"], words, strict=True))
        server.kill()


def test_a_bucket_reads_like_a_folder_and_takes_no_writes(host, s3):
    done = host.run("mount", "s3a://bucket/in", "/mnt/data", *options(s3))
    assert "read-only" in done.stdout + done.stderr
    path = host.root / "mnt" / "data"
    assert (path / "many" / "7").read_bytes() == b"x"
    assert tree(path) == FILES
    assert os.listdir(path / "marked") == [] and not (path / "absent").exists()
    with fails_with(errno.EROFS):
        (path / "new").write_bytes(b"")
    assert s3["fs.s3a.secret.key"] not in (host.home / "mounts.toml").read_text()


def test_each_refusal_names_its_cause(host, s3):
    for source, change, cause in [
        ("s3://bucket", {"fs.s3a.secret.key": "wrong"}, "secret key is wrong"),
        ("s3://bucket", {"fs.s3a.access.key": "AKIAUNKNOWN"}, "access key is unknown"),
        ("s3://bucket", {"fs.s3a.secret.key": "two words"}, "copy it again"),
        ("s3://bucket", {"fs.s3a.aws.credentials.provider": "InstanceProfileCredentialsProvider"}, "anonymously"),
        ("s3://absent", {}, "does not exist"),
    ]:
        assert cause in host.run("mount", source, "/mnt/data", *options(s3 | change), status=1).stderr


@pytest.mark.long
def test_health_follows_the_service(host, s3):
    with contextlib.closing(Link(int(s3["fs.s3a.endpoint"].rpartition(":")[2]))) as link:
        relayed = s3 | {"fs.s3a.endpoint": f"http://127.0.0.1:{link.port}"}
        host.run("mount", "s3a://bucket/in", "/mnt/data", "--freshness", "0s", *options(relayed))
        link.cut(silently=False)
        with fails_with(errno.EIO):
            os.listdir(host.root / "mnt/data")
        assert host.json("status")["mounts"][0]["health"] == "unreachable"
        link.mend()
        assert os.listdir(host.root / "mnt/data")
        assert host.json("status")["mounts"][0]["health"] == "ok"
