"""The rivals' side of each comparison."""
