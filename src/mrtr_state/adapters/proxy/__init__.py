"""The guard in front of a Streamable HTTP server in any language."""
