"""The front doors: `Checkpointer`, `FolderWriter`, and when to save."""
