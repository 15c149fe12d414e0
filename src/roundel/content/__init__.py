"""What conversations are made of: messages, approvals, usage, and who is calling."""
