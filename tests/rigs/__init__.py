"""Storage as jobs meet it on clusters: mounts that cache and stall, stores that throttle, and real NFS."""
