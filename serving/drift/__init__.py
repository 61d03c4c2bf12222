"""Whether the rows that a model scores look like those that it was trained on."""
