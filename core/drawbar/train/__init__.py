"""The training loop and its parts: the step, evaluation, hooks, logging and the checkpoint manager."""
