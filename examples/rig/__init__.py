"""What the examples, tests and benchmarks share: real server processes, and a client that sends anything."""
