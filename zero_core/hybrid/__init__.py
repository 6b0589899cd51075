"""Tensor and pipeline parallelism. Both leave each rank a smaller plain model, which ZeRO then shards."""
