"""What the fold knows about each operator: how to cross it, join at it, or absorb in it."""
