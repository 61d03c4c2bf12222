"""Models, the Petastorm stream, the training loop, and evaluation. Nothing here needs Spark."""

from clickcross.common.threads import shorten_spinning

# Here, since OpenMP reads its settings once, when torch is imported.
shorten_spinning()
