"""Going back to a past step of a run: to fork from it, or to replay it."""
