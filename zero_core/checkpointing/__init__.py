"""A sharded model's and optimizer's state under the plain names: in pieces for checkpoints, and whole."""
