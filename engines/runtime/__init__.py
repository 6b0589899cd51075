"""What any background work needs: threads, waiting, outcomes and the interpreter's exit."""
