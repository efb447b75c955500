"""What the guard costs, beside its peers. docs/performance.md has the method and the current figures."""
