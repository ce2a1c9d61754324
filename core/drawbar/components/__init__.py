"""From a config entry to a live component, and what is saved of it."""
