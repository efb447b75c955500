"""The real library in a simulated world. `docs/simulation.md` says how to run it and how to read a failure."""
