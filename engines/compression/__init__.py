"""Lossless compression of data files, between the checksums and the storage.

A file's *plain* bytes are those that the engine wrote, and all offsets and checksums outside this package
refer to them. They are cut into *frames* of one size, each coded by itself, so that a partial read decodes
little more than it needs. Frames are *stored* in the order in which they arrive, and the piece table says
where each one is.
"""
