"""Small helpers that most of the benchmarks use."""

import argparse
import random
from collections.abc import Iterable
from typing import Any, TypeVar

Json = dict[str, Any]
T = TypeVar("T")


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    """A parser whose help keeps the description's line breaks."""
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def shuffled(items: Iterable[T]) -> list[T]:
    """Contestants run in a new order each round, so that none always follows the same one."""
    result = list(items)
    random.shuffle(result)
    return result
