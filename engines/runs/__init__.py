"""The jobs around a run that need no torch: pinning, recording metrics, copying, and the history."""
