"""Lets a model call tools from code that runs in a sandbox."""
