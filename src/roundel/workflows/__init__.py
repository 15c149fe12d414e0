"""Workflows: async functions whose steps are checkpointed, and four patterns made of them."""

from roundel.workflows.errors import CheckpointError, StepError, StepRefusedError
from roundel.workflows.flow import Flow
from roundel.workflows.patterns import concurrent, group_chat, handoff, sequential
from roundel.workflows.workflow import Workflow, workflow

__all__ = [
    "CheckpointError",
    "Flow",
    "StepError",
    "StepRefusedError",
    "Workflow",
    "concurrent",
    "group_chat",
    "handoff",
    "sequential",
    "workflow",
]
