"""The ways into a guard. Each is a worker's server, with a client's means to send it a request."""
