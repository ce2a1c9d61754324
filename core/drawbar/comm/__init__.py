"""The ranks of a job, and the collectives between them."""
