"""What every peer shares. Importing this package turns telemetry off."""

import os

os.environ.update(
    AGNO_TELEMETRY="false",
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    OTEL_SDK_DISABLED="true",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    ENABLE_INSTRUMENTATION="false",
    AGENT_FRAMEWORK_USER_AGENT_DISABLED="true",
    PYDANTIC_AI_NO_BANNER="1",
)
MODEL_URL = os.environ["MODEL_URL"]  # no default: never fall back to a real provider
MODEL = "gpt-4o-mini"
INSTRUCTIONS = "You help customers with their orders."


async def lookup(order_id: str) -> str:
    """Look up the status of an order."""
    return f"{order_id} shipped"
