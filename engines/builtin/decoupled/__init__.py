"""The engine whose writer is a process of its own, and so outlives a killed trainer."""
