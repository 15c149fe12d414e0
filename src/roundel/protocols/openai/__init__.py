"""OpenAI's Chat Completions and Responses APIs, for the client and the server."""
