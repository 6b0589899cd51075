"""From a user's objects to a tree of values and pieces of tensors, and back."""
