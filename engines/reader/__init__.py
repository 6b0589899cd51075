"""From a checkpoint's files to tensors: planning the reads, verifying them, and sharing them."""
