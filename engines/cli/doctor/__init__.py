"""`zero-ckpt doctor`: whether this machine and this storage are fit for checkpoints.

The command's own process imports no torch, loads no engine and never touches the storage. A worker process
does all that, so whatever crashes or hangs there is only a finding.
"""
