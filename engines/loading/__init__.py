"""A load: choosing a checkpoint that every rank can read, and filling the live state from it."""
