"""Checkpoints for PyTorch: one format, one commit protocol, and engines that decide how bytes are written."""
