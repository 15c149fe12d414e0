"""Messages, options, updates, streams and the chat client."""
