"""Folders that not all ranks share, as on the nodes' own disks.

Each node then commits the *part* that its ranks wrote, under a manifest that lists those ranks. A save is
whole only if the parts on all nodes together have every rank.
"""
