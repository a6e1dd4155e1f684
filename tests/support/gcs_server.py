"""gcp-storage-emulator, for Google Cloud Storage, on loopback."""

import contextlib
import os
import sys
from pathlib import Path
from unittest import mock

import fsspec
from store_servers import BUCKET, Prefix, free_ports, running


class Store(Prefix):
    scheme = "gs"

    @contextlib.contextmanager
    def connected(self, allowed=None):
        """Use gs:// only in here, where gcsfs looks for no credentials and asks no metadata service.

        With `allowed`, the server lets this client use only the objects whose names start so.
        """
        settings = {"endpoint_url": self.endpoint, "token": "anon", "project": "tests"}
        if allowed is not None:
            settings["session_kwargs"] = {"headers": {"X-Allowed": f"/{allowed}"}}
        environment = {
            "STORAGE_EMULATOR_HOST": self.endpoint,
            "GCSFS_NO_TELEMETRY": "true",
            "NO_GCE_CHECK": "true",
            "GCE_METADATA_HOST": self.endpoint.removeprefix("http://"),
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        with mock.patch.dict(os.environ, environment), mock.patch.dict(fsspec.config.conf, gs=settings):
            yield self


@contextlib.contextmanager
def serving(folder):
    """Yields the endpoint."""
    endpoint = f"http://127.0.0.1:{(port := next(free_ports()))}"
    with running([sys.executable, Path(__file__).with_name("gcs_emulator.py"), str(port), BUCKET], folder, endpoint):
        yield endpoint
