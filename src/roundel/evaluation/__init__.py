"""Scores an agent, a chat client or a function on a set of cases."""

from roundel.evaluation.attempts import Attempt
from roundel.evaluation.cases import Case
from roundel.evaluation.checks import Contains, Equals, Evaluator, Regex, Schema, Score, ToolCalls
from roundel.evaluation.comparison import Comparison
from roundel.evaluation.errors import CasesError, ThresholdError
from roundel.evaluation.files import load_cases
from roundel.evaluation.function_check import Check
from roundel.evaluation.judges import Coherence, Correctness, Groundedness, Judged, Relevance, Rubric
from roundel.evaluation.report import Report, assert_passes
from roundel.evaluation.results import Rate, Result
from roundel.evaluation.run import evaluate, evaluate_sync

__all__ = [
    "Attempt",
    "Case",
    "CasesError",
    "Check",
    "Coherence",
    "Comparison",
    "Contains",
    "Correctness",
    "Equals",
    "Evaluator",
    "Groundedness",
    "Judged",
    "Rate",
    "Regex",
    "Relevance",
    "Report",
    "Result",
    "Rubric",
    "Schema",
    "Score",
    "ThresholdError",
    "ToolCalls",
    "assert_passes",
    "evaluate",
    "evaluate_sync",
    "load_cases",
]
