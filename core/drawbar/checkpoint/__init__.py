"""Checkpoints: their format, writing them in the background, finding a valid one, and loading it."""
