"""Wire formats, each written once for the client and the server side."""
