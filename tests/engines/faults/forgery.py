"""Editing a checkpoint and mending its checksums, so that the edit reaches the code behind them."""

import json
from pathlib import Path

from engines.format import names
from engines.format.checksums import chunk_sums, digest


class Raw(str):
    """Goes into the JSON as it is."""

    def __new__(cls, text):
        return super().__new__(cls, f"<raw>{text.encode('latin-1').hex()}</raw>")


def _dump(value):
    first, *rest = json.dumps(value, separators=(",", ":")).encode().split(b'"<raw>')
    for part in rest:
        raw, _, after = part.partition(b'</raw>"')
        first += bytes.fromhex(raw.decode()) + after
    return first


class Forgery:
    """Change `manifest`, `tables` or `data`, then `write`."""

    def __init__(self, files):
        self.manifest = json.loads(files[names.MANIFEST])
        self._version = self.manifest["version"]
        for key in ("checksum", "summary_checksum", "version"):
            del self.manifest[key]
        self._parts = list(self.manifest["parts"])
        self._names = [names.table_file(self.manifest["summary"]["id"], part[0]) for part in self._parts]
        self.tables = [json.loads(files[name]) for name in self._names]
        self._records = {file["name"]: file for table in self.tables for file in table["files"]}
        self.data = {name: files[name] for name in self._records}

    @staticmethod
    def read(folder):
        return {file.name: file.read_bytes() for file in Path(folder).glob("[!.]*")}

    def replace_data(self, name, data):
        self.data[name] = data
        if frames := self._records[name].get("frames"):  # As the one frame of a small file.
            frames.update(starts=[0], lengths=[len(data)], sums=digest(data))
            return
        self._records[name].update(size=len(data), sums=chunk_sums(memoryview(data), 1 << 16).hex())

    def write(self, folder, garble=lambda name, data: data):
        """`garble` may change each document's bytes before they are summed."""
        files = dict(self.data)
        for name, table, part in zip(self._names, self.tables, self._parts, strict=True):
            files[name] = garble(name, _dump(table))
            part[1:3] = len(files[name]), digest(files[name])
        members = dict(self.manifest)
        summary = garble("summary", _dump(members.pop("summary", None)))
        head = b'"version":%d,\n"summary":%s,\n' % (self._version, summary)
        body = garble("body", _dump(members)[1:])
        rest = b'"summary_checksum":"%s",%s%s\n' % (digest(head).encode(), head, body)
        files[names.MANIFEST] = b'{"checksum":"%s",%s' % (digest(rest).encode(), rest)
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
