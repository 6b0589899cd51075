from __future__ import annotations

from engines.sdk import Compressor

try:
    import zstandard
except ImportError as error:
    raise ImportError("it needs the package zstandard (pip install 'zero-ckpt[zstd]')") from error


class Zstd(Compressor):
    """Zstandard, with little but its Huffman stage: trained values have skewed bytes, but few repeats."""

    def __init__(self) -> None:
        parameters = zstandard.ZstdCompressionParameters(
            strategy=zstandard.STRATEGY_FAST, hash_log=6, min_match=7
        )
        self._encoder = zstandard.ZstdCompressor(compression_params=parameters)
        self._decoder = zstandard.ZstdDecompressor()

    def compress(self, data: memoryview) -> bytes:
        return self._encoder.compress(data)

    def decompress(self, data: memoryview, size: int) -> bytes:
        # The library allocates as much as the header states, and fails rather than make more.
        if zstandard.frame_content_size(data) != size:
            raise ValueError(f"the data does not stand for {size:,} bytes")
        return self._decoder.decompress(data)
