"""The bytes of a checkpoint's manifest, tables and file headers, and the names of its files."""
