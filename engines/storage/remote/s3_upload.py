"""The requests of one multipart upload to S3."""

from __future__ import annotations

import contextlib
import logging
import uuid
from typing import Any

from engines.storage.location import temporary_for
from engines.storage.remote.requests import Address
from engines.storage.remote.s3_client import S3Client
from engines.storage.retry import TRANSIENT, Patience

log = logging.getLogger("engines")


class Multipart:
    """Where a folder's uploads cannot be listed, an empty temporary object names this one while it lasts."""

    def __init__(self, client: S3Client, folder: Address, name: str, patience: Patience) -> None:
        folder = folder._replace(patience=patience)
        self._client, self._folder, self._name, self._file = client, folder, name, folder.join(name)
        self._write_id = uuid.uuid4().hex
        self._parts: dict[int, dict[str, Any]] = {}
        self._note: Address | None = None
        attempts: list[None] = []
        signed = client.signed_as(self._write_id)
        answer = client.call("create_multipart_upload", self._file, lambda: attempts.append(None), **signed)
        self._id, self._may_have_twins = answer["UploadId"], len(attempts) > 1
        try:
            if not self._is_listed():
                self._note = folder.join(temporary_for(name, ""))
                client.call("put_object", self._note, Body=b"")
        except BaseException:
            self.abort()
            raise

    def _is_listed(self) -> bool:
        client = self._client
        if client.lists_uploads_by_folder is None:
            try:
                client.lists_uploads_by_folder = self._name in dict(client.uploads(self._folder))
            except OSError as error:
                if error.errno in TRANSIENT:
                    raise
                client.lists_uploads_by_folder = True  # Where no listing is allowed, a note helps nobody.
        return client.lists_uploads_by_folder

    def send_part(self, number: int, data: memoryview) -> None:
        payload = self._client.payload(data)
        self._keep(number, self._part("upload_part", number, **payload) | payload)

    def copy_part(self, number: int, source: dict[str, str], start: int, stop: int) -> None:
        span = f"bytes={start}-{stop - 1}"
        answer = self._part("upload_part_copy", number, CopySource=source, CopySourceRange=span)
        self._keep(number, answer["CopyPartResult"])

    def _part(self, method: str, number: int, **parameters: Any) -> Any:
        return self._client.call(method, self._file, UploadId=self._id, PartNumber=number, **parameters)

    def _keep(self, number: int, facts: dict[str, Any]) -> None:
        wanted = facts.keys() & {"ETag", f"Checksum{self._client.algorithm}"}
        self._parts[number] = {"PartNumber": number, **{key: facts[key] for key in wanted}}

    def complete(self) -> None:
        parts = [part for _, part in sorted(self._parts.items())]
        request: dict[str, Any] = {"UploadId": self._id, "MultipartUpload": {"Parts": parts}}
        self._client.publish("complete_multipart_upload", self._file, self._write_id, **request)
        with contextlib.suppress(OSError):
            self._tidy()

    def abort(self) -> None:
        try:
            self._client.abort(self._file.briefly(), self._id)
            self._tidy()
        except OSError as error:
            log.warning("An unfinished upload could not be aborted: %s", error)

    def _tidy(self) -> None:
        if self._may_have_twins:  # Begun by an attempt whose answer was lost.
            self._client.abort_all(self._folder.briefly(), self._name)
        if self._note is not None:
            self._client.call("delete_object", self._note.briefly())
