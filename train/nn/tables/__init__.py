"""The embedding tables, and the memory that they take."""
