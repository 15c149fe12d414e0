"""The demo: a support desk, and the command that runs it."""
