"""What a checkpoint may need of its reader beyond format version 1.

A checkpoint that needs none of these is version 1. Any other is version 2, and lists those that it needs.
Add a name here for whatever an older reader would misread, or take for damage. Names never change.
"""

from __future__ import annotations

BY_RANK = "by_rank"
"""Values and tensors that were found to differ by rank, with each rank's in its piece table."""

COMPRESSION = "compression"
"""Data files that are stored as frames, by the compressor that the summary names."""

OBJECTS = "objects"
"""The `object` node, and the codecs for UUIDs, `BytesIO` and the generators of Python and numpy."""

KNOWN = frozenset({OBJECTS, BY_RANK, COMPRESSION})
