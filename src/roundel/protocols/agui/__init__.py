"""AG-UI, for the client and the server."""
