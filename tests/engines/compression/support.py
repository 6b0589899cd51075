import json
import zlib

import torch

from engines.sdk import Compressor


def trained(seed=0, size=400_001):
    """Values with the statistics of weights, over several frames."""
    generator = torch.Generator().manual_seed(seed)
    return {
        "full": torch.randn(size, generator=generator) * 0.02,
        "half": (torch.randn(size, generator=generator) * 0.02).bfloat16(),
    }


def files_of(folder):
    return [
        file
        for table in sorted(folder.glob("*-rank*.json"))
        for file in json.loads(table.read_text())["files"]
    ]


def summary_of(folder):
    return json.loads((folder / "manifest.json").read_text())["summary"]


class Deflate(Compressor):
    def compress(self, data):
        return zlib.compress(data, 1)

    def decompress(self, data, size):
        return zlib.decompressobj().decompress(data, size)


class Lossy(Deflate):
    def decompress(self, data, size):
        return super().decompress(data, size)[:-1] + b"\xff"


class Unbounded(Deflate):
    def decompress(self, data, size):
        return zlib.decompress(data)


class Broken(Deflate):
    def decompress(self, data, size):
        raise RuntimeError("not this version")
