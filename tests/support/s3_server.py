"""A real S3 server, SeaweedFS, on loopback. A test module gets its fixtures by importing `s3_server` and `s3`."""

import contextlib
import functools
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import aiobotocore.session
import fsspec
import pytest
import s3fs
from processes import ROOT
from store_servers import BUCKET, Prefix, free_ports, missing, running, shared

_KEY, _SECRET = "dummy-key", "dummy-secret"
_PORTS = [f"{service}.port{kind}" for service in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


class Store(Prefix):
    scheme = "s3"

    @contextlib.contextmanager
    def connected(self, **options):
        """Use s3:// only in here, where no client can turn to a cloud, its metadata address or the user's own keys."""
        settings = {"endpoint_url": self.endpoint, "key": _KEY, "secret": _SECRET}
        # A request that timed out on a busy machine, and was sent again, would be carried out twice.
        retries = {"total_max_attempts": 1, "mode": "standard"}
        settings["config_kwargs"] = {"proxies": {}, "retries": retries, "read_timeout": 200, "connect_timeout": 200}
        settings |= options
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
def serving(folder):
    """Yields the endpoint."""
    weed = shutil.which("weed") or shutil.which("weed", path=ROOT / "build" / "seaweedfs" / "bin")
    if weed is None:
        missing("SeaweedFS")
    ports = dict(zip(_PORTS, free_ports(), strict=False))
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
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    try:
        # One volume is enough, and it is ready at once.
        with running(command, folder, f"{endpoint}/status", WEED_MASTER_VOLUME_GROWTH_COPY_1="1"):
            with Store(endpoint).connected() as store:
                store.fs.mkdir(BUCKET)
                for _ in range(2):  # A new server takes one write, and holds the next back for 15 to 20 s.
                    store.fs.pipe_file(f"{store.url}/ready", b"ready")
            yield endpoint
    finally:
        for name, port in ports.items():  # It makes these sockets whatever it is told.
            Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)


@pytest.fixture
def s3_server(pytestconfig):
    return shared(serving, pytestconfig)


@pytest.fixture
def s3(s3_server):
    with Store(s3_server).connected() as store:
        yield store
