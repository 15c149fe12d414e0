"""An evaluation's outcome, and its plain forms: a table, JSON and JUnit XML."""

import os
from pathlib import Path
from xml.etree import ElementTree

from msgspec import DecodeError, Struct, json, structs

from roundel.errors import UsageError
from roundel.evaluation.comparison import Comparison, compare
from roundel.evaluation.errors import ThresholdError
from roundel.evaluation.page import page
from roundel.evaluation.results import Rate, Result, percent, rate_of, visible

_PROBLEMS_SHOWN = 10


class Report(Struct, frozen=True):
    """Every result, in the order of the cases. Printing it gives the table.

    `definitions` has digests of how each evaluator was set up, by which a later run knows its own checks again.
    """

    name: str
    started: str
    evaluators: list[str]
    results: list[Result]
    seconds: float = 0
    definitions: dict[str, list[str]] = {}

    @property
    def overall(self) -> Rate:
        """An attempt passes if every evaluator that applies to it passes."""
        return rate_of([(result.key, result.status) for result in self.results])

    @property
    def pass_rate(self) -> float:
        return self.overall.rate

    @property
    def rates(self) -> dict[str, Rate]:
        """Each evaluator's rate, over the attempts that it applies to. One with no answer is an error."""
        return {name: rate_of(self._outcomes(name)) for name in self.evaluators}

    def _outcomes(self, name: str) -> list[tuple[str, str]]:
        return [(result.key, result.outcome(name)) for result in self.results if result.has(name)]

    def passes(self, threshold: float = 1) -> bool:
        """Whether the pass rate reaches `threshold`. A run that scored nothing reaches none, not even 0."""
        overall = self.overall
        return overall.rate >= checked_threshold(threshold) and overall.passed + overall.failed > 0

    def verdict(self, threshold: float = 1) -> str:
        """`passes`, in words."""
        overall = self.overall
        passes = self.passes(threshold)
        if overall.passed + overall.failed == 0:
            return "Nothing could be scored, which reaches no threshold."
        word = "reaches" if passes else "is under"
        return f"The pass rate, {percent(overall.rate)}, {word} the threshold of {percent(threshold)}."

    def compare(self, baseline: "Report") -> Comparison:
        """What changed since an earlier run, in the cases and by the checks that both have."""
        return compare(self, baseline)

    def table(self, baseline: "Report | None" = None) -> str:
        """The rates and the first problems, as text that is safe to print."""
        lines = self._rate_lines()
        problems = self._problem_lines()
        if problems:
            lines += ["", *problems]
        reused = sum(result.reused for result in self.results)
        if reused:
            lines += ["", f"{reused:,} of {len(self.results):,} results were reused from the journal."]
        if baseline:
            lines += ["", str(self.compare(baseline))]
        return "\n".join(lines)

    def _rate_lines(self) -> list[str]:
        rows = [["CHECK", "PASSED", "FAILED", "ERRORS", "RATE", "95% INTERVAL"]]
        for name, rate in [*self.rates.items(), ("overall", self.overall)]:
            figures = ["-", "-"]
            if rate.cases:
                figures = [percent(rate.rate), f"{percent(rate.low)} to {percent(rate.high)}"]
            rows.append([_short_line(name), str(rate.passed), str(rate.failed), str(rate.errors), *figures])
        name_width, *widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ["  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]) for name, *cells in rows]

    def _problem_lines(self) -> list[str]:
        not_passed = [result for result in self.results if result.status != "passed"]
        lines = []
        for result in not_passed[:_PROBLEMS_SHOWN]:
            problems = _short_line(" ".join(result.problems))
            lines.append(f"{result.status} {_one_line(self.label(result))}: {problems}")
        if len(not_passed) > _PROBLEMS_SHOWN:
            lines.append(f"... and {len(not_passed) - _PROBLEMS_SHOWN:,} more.")
        return lines

    def __str__(self) -> str:
        return self.table()

    def label(self, result: Result) -> str:
        """A result's case, and its repeat if there are several."""
        if self.results[-1].repeat > 1:
            return f"{result.id} #{result.repeat}"
        return result.id

    def to_json(self) -> str:
        """Everything, with the rates. `Report.load` reads it back."""
        results = [{"status": result.status, **structs.asdict(result)} for result in self.results]
        whole = {"overall": self.overall, "rates": self.rates, **structs.asdict(self), "results": results}
        return json.format(json.encode(whole)).decode() + "\n"

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Report":
        """A report that was saved as JSON."""
        try:
            return json.decode(Path(path).read_text("utf-8-sig"), type=Report)
        except (OSError, DecodeError, UnicodeDecodeError) as error:
            raise UsageError(f"{path} cannot be read as a JSON report: {getattr(error, 'strerror', error)}.") from None

    def to_junit(self) -> str:
        """JUnit XML, with a test for each attempt."""
        overall = self.overall
        name = visible(self.name)
        counts = {"tests": str(len(self.results)), "failures": str(overall.failed), "errors": str(overall.errors)}
        root = ElementTree.Element("testsuites", counts)
        suite = ElementTree.SubElement(root, "testsuite", counts, name=name, time=f"{self.seconds:.3f}")
        for result in self.results:
            label = visible(self.label(result))
            test = ElementTree.SubElement(suite, "testcase", classname=name, name=label, time=f"{result.seconds:.3f}")
            if result.status != "passed":
                tag = "failure" if result.status == "failed" else "error"
                problem = ElementTree.SubElement(test, tag, message=_short_line(" ".join(result.problems)))
                lines = [*result.problems, f"Input: {result.input}", f"Output: {result.output or ''}"]
                problem.text = visible("\n".join(lines))
        ElementTree.indent(root)
        return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'

    def to_html(self, baseline: "Report | None" = None) -> str:
        """One page that loads nothing and runs no script."""
        return page(self, baseline)

    def save(self, path: str | os.PathLike[str], *, baseline: "Report | None" = None) -> None:
        """Write a .json, .xml or .html file. An earlier file is replaced only by a whole new one."""
        path = report_path(path)
        match path.suffix.lower():
            case ".json":
                text = self.to_json()
            case ".xml":
                text = self.to_junit()
            case _:
                text = self.to_html(baseline)
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_text(text, "utf-8")
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
        except OSError as error:
            raise UsageError(f"{path} cannot be written: {error.strerror}.") from None


def assert_passes(report: Report, threshold: float = 1) -> None:
    """Fail a test, with the table, unless the report reaches the threshold."""
    __tracebackhide__ = True  # pytest then points at the caller
    if not report.passes(threshold):
        raise ThresholdError(f"{report.verdict(threshold)}\n\n{report}")


def checked_threshold(threshold: float) -> float:
    if not 0 <= threshold <= 1:
        raise UsageError(f"A threshold is a share from 0 to 1, such as 0.9, not {threshold}.")
    return threshold


def report_path(path: str | os.PathLike[str]) -> Path:
    if Path(path).suffix.lower() not in (".json", ".xml", ".html"):
        raise UsageError(f"{path}: the name of a report ends in .json, .xml (JUnit) or .html.")
    return Path(path)


def _one_line(text: str) -> str:
    return " ".join(visible(text).split())


def _short_line(text: str) -> str:
    line = _one_line(text)
    if len(line) > 200:
        return f"{line[:197]}..."
    return line
