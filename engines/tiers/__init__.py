"""Saves that commit to a fast local folder first, and are then copied to the checkpoint directory."""
