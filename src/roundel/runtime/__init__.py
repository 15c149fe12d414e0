"""Callers, services and runs. It knows nothing of HTTP."""
