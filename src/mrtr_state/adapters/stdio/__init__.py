"""The guard between a host and a stdio server in any language."""
