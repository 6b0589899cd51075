"""Copies of each node's part of a save in the tiers of other nodes, so that a lost node loses no step.

A *node* is the ranks that share a tier, and is named by the lowest of them, which alone moves its bytes.
"""
