"""Conversations: their messages, their values, and the contract of the store that keeps them."""
