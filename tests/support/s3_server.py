"""A real S3 server, SeaweedFS, on loopback. A test module gets its fixtures by importing `s3_server` and `s3`."""

import contextlib
import functools
import json
import os
import random
import shutil
import socket
import subprocess
import time
import urllib.request
import uuid
from pathlib import Path
from unittest import mock

import aiobotocore.session
import fsspec
import pytest
import s3fs
from processes import ROOT

BUCKET = "runs"
INSTALL = "micromamba create -y -p ./build/seaweedfs -c conda-forge seaweedfs"
_KEY, _SECRET = "dummy-key", "dummy-secret"
_PORTS = [f"{service}.port{kind}" for service in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


class Store:
    """A fresh prefix on the server, at `url`. It can be sent to ranks."""

    def __init__(self, endpoint):
        self.endpoint, self.url = endpoint, f"s3://{BUCKET}/{uuid.uuid4().hex}"

    @contextlib.contextmanager
    def connected(self, **options):
        """Use s3:// only in here, where no client can turn to a cloud, its metadata address or the user's own keys."""
        settings = {"endpoint_url": self.endpoint, "key": _KEY, "secret": _SECRET} | options
        # A request that timed out on a busy machine, and was sent again, would be carried out twice.
        retries = {"total_max_attempts": 1, "mode": "standard"}
        settings["config_kwargs"] = {"proxies": {}, "retries": retries, "read_timeout": 200, "connect_timeout": 200}
        environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": _KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        with mock.patch.dict(os.environ, environment, clear=True), mock.patch.dict(fsspec.config.conf, s3=settings):
            settings["session"] = _session()
            yield self

    def run(self, function, *args, **kwargs):
        """For ranks: `ranks(2).run(s3.run, function, ...)`."""
        with self.connected():
            return function(*args, **kwargs)

    @property
    def fs(self):
        """A client that is not gan_zero's, and caches nothing."""
        return s3fs.S3FileSystem(use_listings_cache=False, default_cache_type="none")

    def objects(self, url=None):
        """The names of all objects under a prefix, relative to it."""
        prefix = (url or self.url).removeprefix("s3://") + "/"
        found = self.fs.find(prefix, detail=True)  # SeaweedFS lists a folder for a while after its last object.
        return {name.removeprefix(prefix) for name, entry in found.items() if entry["size"]}


@functools.cache
def _session():
    """Shared, so that a new client or a forked process needn't parse botocore's data again."""
    return aiobotocore.session.AioSession()


@contextlib.contextmanager
def requests(before=lambda method, arguments: None):
    """The list of this process's S3 requests, as `(method, arguments)`. `before` is called ahead of each."""
    seen, original = [], s3fs.S3FileSystem._call_s3

    async def call(self, method, *args, **kwargs):
        before(method, kwargs)
        seen.append((method, kwargs))
        return await original(self, method, *args, **kwargs)

    with mock.patch.object(s3fs.S3FileSystem, "_call_s3", call):
        yield seen


def downloaded(seen, suffix=".safetensors"):
    """The number of bytes of each download among these requests."""
    ranges = [each["Range"] for method, each in seen if method == "get_object" and each["Key"].endswith(suffix)]
    return [1 + int(last) - int(first) for first, last in (text.removeprefix("bytes=").split("-") for text in ranges)]


@contextlib.contextmanager
def serving(weed, folder):
    """Yields the endpoint."""
    ports = dict(zip(_PORTS, _free_ports(), strict=False))
    identity = {"name": "tests", "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    options = ports | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.electionTimeout": "200ms",
        "master.heartbeatInterval": "50ms",
        "volume.max": 32,
        "volume.minFreeSpace": "1MiB",
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "s3.json",
        "s3.iam": "false",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    command = [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
    endpoint, log = f"http://127.0.0.1:{ports['s3.port']}", folder / "log"
    environment = {"HOME": str(folder), "TMPDIR": str(folder)}  # No proxy, and none of the user's settings.
    environment["WEED_MASTER_VOLUME_GROWTH_COPY_1"] = "1"  # One volume is enough, and it is ready at once.
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output) as server,
    ):
        try:
            deadline, opener = time.monotonic() + 120, urllib.request.build_opener(urllib.request.ProxyHandler({}))
            while not _answers(opener, f"{endpoint}/status"):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
                time.sleep(0.1)
            with Store(endpoint).connected() as store:
                store.fs.mkdir(BUCKET)
                for _ in range(2):  # A new server takes one write, and holds the next back for 15 to 20 s.
                    store.fs.pipe_file(f"{store.url}/ready", b"ready")
            yield endpoint
        finally:
            server.kill()
            for name, port in ports.items():  # It makes these sockets whatever it is told.
                Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)


def _free_ports():
    """From below the range that the system hands out, or a rank of another test might get one before the server."""
    for port in random.Random(os.getpid()).sample(range(10_000, 30_000), 1000):
        with contextlib.suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port


def _answers(opener, url):
    try:
        opener.open(url, timeout=5).close()
    except OSError:
        return False
    return True


def find_weed():
    return shutil.which("weed") or shutil.which("weed", path=ROOT / "build" / "seaweedfs" / "bin")


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    if (weed := find_weed()) is None:
        (pytest.fail if os.environ.get("GAN_ZERO_REQUIRE_S3") else pytest.skip)(f"needs SeaweedFS: `{INSTALL}`")
    with serving(weed, folder := tmp_path_factory.mktemp("seaweedfs")) as endpoint:
        yield endpoint
    shutil.rmtree(folder)


@pytest.fixture
def s3(s3_server):
    with Store(s3_server).connected() as store:
        yield store
