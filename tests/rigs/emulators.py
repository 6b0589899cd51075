"""Emulators of Google's and Azure's stores on loopback, used with rights on objects only.

Both stand behind the front of `tests.s3`, so its weather and faults apply. Azurite comes from npm, and
AZURITE names its `azurite-blob` program.
"""

import base64
import contextlib
import datetime
import os
import re
import shutil
import subprocess
import sys
import uuid

from tests.s3 import Bucket, Server, passing_on

_ACCOUNT, _KEY = "tests", base64.b64encode(b"dummy-account-key").decode()
_GCS = """
import functools, http.server
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage
handler = functools.partial(RequestHandler, Storage(use_memory_fs=True))
server = http.server.HTTPServer(("127.0.0.1", 0), handler)
print(f"http://127.0.0.1:{server.server_port}", flush=True)
server.serve_forever()
"""


@contextlib.contextmanager
def _behind_front(command, folder, **settings):
    """The program prints its address once it listens."""
    quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command, cwd=folder, env=os.environ | settings, **quiet) as process:
        try:
            found = next(
                filter(None, (re.search(r"127\.0\.0\.1:([1-9]\d*)", line) for line in process.stdout))
            )
            with contextlib.closing(Server(passing_on(int(found[1])))) as front:
                yield front
        finally:
            process.kill()


def gcs_server(folder):
    return _behind_front([sys.executable, "-c", _GCS], folder)


def azure_server(folder):
    program = os.environ.get("AZURITE") or shutil.which("azurite-blob")
    if not program:
        raise RuntimeError("These tests need Azurite. `make test-storage` installs it with npm.")
    command = [program, "--blobHost", "127.0.0.1", "--blobPort", "0", "--inMemoryPersistence", "--silent"]
    command += ["--disableTelemetry", "--skipApiVersionCheck"]
    return _behind_front(command, folder, AZURITE_ACCOUNTS=f"{_ACCOUNT}:{_KEY}")


class GcsBucket(Bucket):
    """As under the role objectAdmin, every request about the bucket itself is refused."""

    def __init__(self, server):
        import requests

        self.server, self.requests, self.name = server, server.requests, f"bucket-{uuid.uuid4().hex[:8]}"
        self.url, self.options = f"gs://{self.name}/run", {"endpoint_url": server.endpoint, "token": "anon"}
        requests.post(f"{server.endpoint}/storage/v1/b", json={"name": self.name}).raise_for_status()
        self.fail(r"/storage/v1/b(/[^/?]*(/storageLayout|/iam)?)?(\?|$)", 403, "Forbidden")


class AzureContainer(Bucket):
    """It is used with a SAS token for this container alone."""

    def __init__(self, server):
        from azure.storage.blob import BlobServiceClient

        self.server, self.requests, self.name = server, server.requests, f"bucket-{uuid.uuid4().hex[:8]}"
        self._endpoint = f"{server.endpoint}/{_ACCOUNT}"
        with BlobServiceClient(self._endpoint, {"account_name": _ACCOUNT, "account_key": _KEY}) as owner:
            owner.create_container(self.name)
        self.url, self.options = f"az://{self.name}/run", self.options_on(self.name)

    def options_on(self, container):
        from azure.storage.blob import generate_container_sas

        expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)
        token = generate_container_sas(_ACCOUNT, container, _KEY, permission="rwdl", expiry=expiry)
        return {"connection_string": f"BlobEndpoint={self._endpoint};SharedAccessSignature={token}"}
