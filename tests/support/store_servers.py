"""What the tests' servers for S3, Google Cloud Storage and Azure have in common. All listen on loopback alone."""

import contextlib
import functools
import os
import random
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
import uuid
from pathlib import Path

import fsspec
import pytest

BUCKET = "runs"


class Prefix:
    """A fresh prefix on a server, at `url`. It can be sent to ranks. A subclass has a `scheme`, and `connected`."""

    def __init__(self, endpoint):
        self.endpoint, self.url = endpoint, f"{self.scheme}://{BUCKET}/{uuid.uuid4().hex}"

    def another(self):
        return type(self)(self.endpoint)

    def run(self, function, *args, **kwargs):
        """For ranks: `ranks(2).run(s3.run, function, ...)`."""
        with self.connected():
            return function(*args, **kwargs)

    @property
    def fs(self):
        """A client that caches nothing."""
        return fsspec.filesystem(self.scheme, use_listings_cache=False, default_cache_type="none")

    def objects(self, url=None):
        """The names of all objects under a prefix, relative to it."""
        prefix = (url or self.url).partition("://")[2] + "/"
        found = self.fs.find(prefix, detail=True)  # SeaweedFS lists a folder for a while after its last object.
        return {name.removeprefix(prefix) for name, entry in found.items() if entry["size"]}


@functools.cache
def shared(serving, config):
    """The endpoint of `serving(folder)`, which starts once in each process of pytest's, and stops at its end."""
    config.add_cleanup((stack := contextlib.ExitStack()).close)
    return stack.enter_context(serving(Path(stack.enter_context(tempfile.TemporaryDirectory()))))


def missing(server):
    (pytest.fail if os.environ.get("GAN_ZERO_REQUIRE_STORES") else pytest.skip)(f"needs {server}: `make store-servers`")


@contextlib.contextmanager
def running(command, folder, url, **environment):
    """Run a server, with no proxy and none of the user's settings. The block starts once `url` answers."""
    log, environment = folder / "log", {"HOME": str(folder), "TMPDIR": str(folder)} | environment
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output) as server,
    ):
        try:
            deadline = time.monotonic() + 120
            while not _answers(url):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
                time.sleep(0.1)
            yield
        finally:
            server.kill()


def free_ports():
    """From below the range that the system hands out, or a rank of another test might get one before the server."""
    for port in random.Random(os.getpid()).sample(range(10_000, 30_000), 1000):
        with contextlib.suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port


def _answers(url):
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5).close()
    except OSError as error:
        return isinstance(error, urllib.error.HTTPError) and error.code < 500
    return True
