"""Other libraries' checkpoint layouts: which files there are, and what their keys mean."""
