"""`drawbar sweep`: `space` reads the arguments, a search proposes trials, and `processes` runs them."""
