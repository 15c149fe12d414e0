"""A2A, for the client and the server."""
