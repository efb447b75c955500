"""Coverage-guided fuzzing of everything that the package parses."""
