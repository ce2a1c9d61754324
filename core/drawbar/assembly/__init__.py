"""From a config to frozen specs, and from those to the objects of a job."""
