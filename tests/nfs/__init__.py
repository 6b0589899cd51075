"""Tests on the real Linux NFS client and server. `python -m tests.nfs` boots the guest that they run in."""
