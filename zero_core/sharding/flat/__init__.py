"""Stages 0 to 2, where every rank has all the weights, in flat buckets."""
