"""Where files are kept: `Location` is the interface, and `resolve` gives one for a path or a URL."""
