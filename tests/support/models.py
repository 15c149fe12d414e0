"""The models that the manual and the provider tests name. When one is retired, change it here first."""

OPENAI = "gpt-6-luna"
CLAUDE = "claude-sonnet-5-6"
CLAUDE_ON_BEDROCK = "claude-opus-5-5"
GEMINI = "gemini-4-argon"
