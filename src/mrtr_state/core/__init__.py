"""Everything that promises 1 to 5 rest on. It imports no extension, no adapter and no store."""
