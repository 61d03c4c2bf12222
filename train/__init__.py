"""Models, the training loop, the Petastorm stream, bundles and the scorer."""
