"""The kinds of file that several formats share, read and written a tensor at a time."""
