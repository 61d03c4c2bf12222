"""Crosses: their hash, their cells in readable values, what the cells show, and how they collide."""
