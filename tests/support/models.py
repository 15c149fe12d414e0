"""The models that the manual and the provider tests name. When one is retired, change it here first."""

OPENAI = "gpt-6-luna"
CLAUDE = "claude-sonnet-5-6"
