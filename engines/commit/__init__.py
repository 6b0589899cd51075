"""One save's way to its manifest: what a writer is given, its files, and the commit protocol. No torch."""
