"""A zero-ckpt engine that streams checkpoints through a host cache of fixed size."""
