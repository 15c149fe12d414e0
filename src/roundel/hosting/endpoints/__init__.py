"""The protocols that a host speaks. Each translates to and from the one runner."""
