"""What a checkpoint directory holds: its listing, its lease, retention and leftover files."""
