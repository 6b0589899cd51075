"""A zero-ckpt engine that commits to a fast local tier and persists in the background."""
