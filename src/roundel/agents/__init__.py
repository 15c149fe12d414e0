"""Agents, the tool loop, sessions and the round trip to chat clients."""
