"""From live tensors to the bytes of files: who writes what, and the memory that it passes through."""
