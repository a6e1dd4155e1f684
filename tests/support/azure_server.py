"""Azurite, Microsoft's emulator of Azure's blob storage, on loopback."""

import base64
import contextlib
import datetime
import os
import shutil
from unittest import mock

import fsspec
from processes import ROOT
from store_servers import BUCKET, Prefix, free_ports, missing, running

_ACCOUNT, _KEY = "tests", base64.b64encode(b"dummy-key").decode()


class Store(Prefix):
    scheme = "az"

    @contextlib.contextmanager
    def connected(self, *, one_container=False):
        """Use az:// only in here. With a connection string, adlfs looks for no other credentials."""
        secret = f"SharedAccessSignature={_container_token()}" if one_container else f"AccountKey={_KEY}"
        settings = {"connection_string": f"AccountName={_ACCOUNT};{secret};BlobEndpoint={self.endpoint}/{_ACCOUNT}"}
        environment = {name: value for name, value in os.environ.items() if not name.startswith("AZURE_")}
        environment |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        with mock.patch.dict(os.environ, environment, clear=True), mock.patch.dict(fsspec.config.conf, az=settings):
            yield self


def _container_token():
    from azure.storage.blob import generate_container_sas

    expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)
    return generate_container_sas(_ACCOUNT, BUCKET, _KEY, permission="racwdl", expiry=expiry)


@contextlib.contextmanager
def serving(folder):
    """Yields the endpoint."""
    node, program = shutil.which("node"), ROOT / "build/azurite/node_modules/.bin/azurite-blob"
    if node is None or not program.exists():
        missing("Azurite")
    endpoint = f"http://127.0.0.1:{(port := next(free_ports()))}"
    options = ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    command = [node, program, "--blobHost", "127.0.0.1", "--blobPort", str(port), *options]
    with running(command, folder, endpoint, AZURITE_ACCOUNTS=f"{_ACCOUNT}:{_KEY}"):
        with Store(endpoint).connected() as store:
            store.fs.mkdir(BUCKET)
        yield endpoint
