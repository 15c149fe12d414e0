"""Serves agents to many tenants."""

from roundel.content.caller import Caller
from roundel.errors import RequestError
from roundel.hosting.agents import HostedAgent
from roundel.hosting.auth import ApiKeys, Jwt, SingleUser
from roundel.hosting.context import RequestContext
from roundel.hosting.host import Host
from roundel.runtime.durable.durable import Durable
from roundel.runtime.feedback import Feedback, FeedbackListing
from roundel.runtime.limits import Limits
from roundel.runtime.listings import Runs, RunSummary, Threads, ThreadSummary
from roundel.runtime.services import Scope
from roundel.runtime.threads import StartedRun, Thread, ThreadContents
from roundel.runtime.traces import Prompt, Trace, TraceSpan
from roundel.runtime.usage_reports import BudgetBalance, UsageReports, UsageTotal

__all__ = [
    "ApiKeys",
    "BudgetBalance",
    "Caller",
    "Durable",
    "Feedback",
    "FeedbackListing",
    "Host",
    "HostedAgent",
    "Jwt",
    "Limits",
    "Prompt",
    "RequestContext",
    "RequestError",
    "RunSummary",
    "Runs",
    "Scope",
    "SingleUser",
    "StartedRun",
    "Thread",
    "ThreadContents",
    "ThreadSummary",
    "Threads",
    "Trace",
    "TraceSpan",
    "UsageReports",
    "UsageTotal",
]
