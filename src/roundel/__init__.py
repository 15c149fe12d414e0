"""Roundel: build AI agents, and serve them to many users."""

from typing import TYPE_CHECKING

from roundel._util import lazy_exports
from roundel.agents.adapter import as_chat_client
from roundel.agents.agent import Agent, DelegatingAgent
from roundel.agents.chat_agent import ChatAgent, as_agent
from roundel.chat.ambient import HostedRun, current_run
from roundel.chat.builder import ReplyBuilder
from roundel.chat.client import ChatClient, ClientInfo, DelegatingChatClient
from roundel.chat.exchange import Request, Response
from roundel.chat.options import ChatOptions, ToolSpec
from roundel.chat.output import OutputFormat
from roundel.chat.responder import Middleware, Respond
from roundel.chat.stream import Stream
from roundel.chat.updates import Emit, Update
from roundel.content.approvals import Answer, Approval
from roundel.content.messages import (
    Citation,
    Event,
    Media,
    Message,
    ProviderStep,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)
from roundel.content.usage import Usage
from roundel.errors import RoundelError, ToolError
from roundel.sessions.rows import SessionKey
from roundel.sessions.session import Session
from roundel.sessions.store import SessionStore
from roundel.tools.base import Tool, ToolSource
from roundel.tools.context import Later, ToolContext
from roundel.tools.function import tool
from roundel.tools.injection import Injected

if TYPE_CHECKING:
    from roundel.codeact.tool import CodeAct
    from roundel.hosting.in_process import as_openai, as_openai_sync
else:  # hidden from type checkers, which would then accept any name
    __getattr__ = lazy_exports(
        __name__, {"CodeAct": "codeact.tool", "as_openai": "hosting.in_process", "as_openai_sync": "hosting.in_process"}
    )
__version__ = "0.1.0"

__all__ = [
    "Agent",
    "Answer",
    "Approval",
    "ChatAgent",
    "ChatClient",
    "ChatOptions",
    "Citation",
    "ClientInfo",
    "CodeAct",
    "DelegatingAgent",
    "DelegatingChatClient",
    "Emit",
    "Event",
    "HostedRun",
    "Injected",
    "Later",
    "Media",
    "Message",
    "Middleware",
    "OutputFormat",
    "ProviderStep",
    "Reasoning",
    "ReplyBuilder",
    "Request",
    "Respond",
    "Response",
    "RoundelError",
    "Session",
    "SessionKey",
    "SessionStore",
    "Stream",
    "Text",
    "Tool",
    "ToolCall",
    "ToolContext",
    "ToolError",
    "ToolResult",
    "ToolSource",
    "ToolSpec",
    "Update",
    "Usage",
    "as_agent",
    "as_chat_client",
    "as_openai",
    "as_openai_sync",
    "current_run",
    "tool",
]
