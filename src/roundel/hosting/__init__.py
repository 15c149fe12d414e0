"""Serves agents to many tenants."""

from roundel.content.caller import Caller
from roundel.errors import RequestError
from roundel.hosting.agents import HostedAgent
from roundel.hosting.auth import ApiKeys, Jwt, SingleUser
from roundel.hosting.context import RequestContext
from roundel.hosting.host import Host
from roundel.runtime.audit import AuditEntry, AuditLog
from roundel.runtime.decisions import Approvals, Runs
from roundel.runtime.durable.durable import Durable
from roundel.runtime.feedback import Feedback, FeedbackListing
from roundel.runtime.inbox import Decided, HostedApproval
from roundel.runtime.limits import Limits
from roundel.runtime.listings import RunSummary, Threads, ThreadSummary
from roundel.runtime.scope import Scope
from roundel.runtime.started import StartedRun
from roundel.runtime.threads import Thread, ThreadContents
from roundel.runtime.traces import Prompt, Trace, TraceSpan
from roundel.runtime.usage_reports import BudgetBalance, UsageReports, UsageTotal

__all__ = [
    "ApiKeys",
    "Approvals",
    "AuditEntry",
    "AuditLog",
    "BudgetBalance",
    "Caller",
    "Decided",
    "Durable",
    "Feedback",
    "FeedbackListing",
    "Host",
    "HostedAgent",
    "HostedApproval",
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
