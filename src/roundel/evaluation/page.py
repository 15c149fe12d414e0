"""The HTML report. Its filters and folds are CSS, so that its policy can forbid every script."""

from collections import Counter
from html import escape
from importlib.resources import files
from statistics import median

from roundel.evaluation.checks import Score
from roundel.evaluation.comparison import CheckChange, Comparison, Move, compare, moves
from roundel.evaluation.results import Rate, Result, Scoresheet, Status, percent, visible

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_ORDER = {"error": 0, "failed": 1, "passed": 2}
_FILTERS = {
    "all": "All",
    "failed": "Failed",
    "error": "Errors",
    "passed": "Passed",
    "worse": "Worse",
    "better": "Better",
}


def page(report: Scoresheet, baseline: Scoresheet | None) -> str:
    moved: dict[str, Move] = {}
    since = ""
    earlier: dict[str, Rate] = {}
    if baseline:
        comparison = compare(report, baseline)
        paragraphs = "".join(f"<p>{_text(line)}</p>" for line in str(comparison).splitlines())
        since = f"<section><h2>Since {_date(baseline)}</h2>{paragraphs}</section>"
        earlier = _earlier_rates(baseline, comparison)
        moved = moves(report, baseline, comparison)
    facts = [_count(report.overall.cases, "case"), _count(len(report.results), "attempt"), _date(report)]
    if reused := sum(result.reused for result in report.results):
        facts.append(f"{reused:,} reused from the journal")
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{_text(report.name)} · Evaluation</title>
<style>{files(__package__).joinpath("page.css").read_text("utf-8")}</style></head>
<body><main>
<header><p class="brand">Roundel evaluation</p><h1>{_isolated(report.name)}</h1><p>{" · ".join(facts)}</p></header>
<div class="tiles">{_tiles(report)}</div>
{since}
<section><h2>Pass rates</h2>{_chart(report, earlier)}</section>
<section><h2>Cases</h2>{_cases(report, moved)}</section>
</main></body></html>
"""


def _text(text: str) -> str:
    return escape(visible(text))


def _own_text(text: str) -> str:
    """For an element that holds nothing else."""
    return escape(visible(text, is_isolated=True))


def _isolated(text: str) -> str:
    """A name among other words, in its own direction."""
    return f"<bdi>{_text(text)}</bdi>"


def _block(text: str) -> str:
    """Each of its lines runs in its own direction."""
    return f'<div class="text" dir="auto">{_own_text(text) or "<i>empty</i>"}</div>'


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _date(report: Scoresheet) -> str:
    return _text(f"{report.started[:16].replace('T', ' ')} UTC")


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def _interval(rate: Rate) -> str:
    return f"{percent(rate.low)} to {percent(rate.high)}"


def _tiles(report: Scoresheet) -> str:
    overall = report.overall
    times = [result.seconds for result in report.results if result.output is not None]
    tokens = sum(result.tokens + result.judge_tokens for result in report.results)
    if not times:
        answers = ("none", "no attempt gave one")
    elif tokens:
        answers = (_duration(median(times)), f"{tokens:,} tokens in all")
    else:
        answers = (_duration(median(times)), f"slowest {_duration(max(times))}")
    tiles = [
        ("Pass rate", percent(overall.rate), _interval(overall)),
        ("Failed", f"{overall.failed:,}", f"{overall.passed:,} passed"),
        ("Errors", f"{overall.errors:,}", "count as not passed"),
        ("Median answer", *answers),
    ]
    return "".join(f"<div><span>{name}</span><b>{value}</b><span>{note}</span></div>" for name, value, note in tiles)


def _earlier_rates(baseline: Scoresheet, comparison: Comparison) -> dict[str, Rate]:
    """Those that measure the same as this run's, by this run's names."""
    rates = baseline.rates
    earlier = {name: rates[old_name] for name, old_name in comparison.checks.items()}
    if not comparison.has_other_checks:
        earlier["overall"] = baseline.overall
    return earlier


def _chart(report: Scoresheet, earlier: dict[str, Rate]) -> str:
    rows = []
    for name, rate in {"overall": report.overall, **report.rates}.items():
        before = earlier.get(name)
        bars = _bar(rate, "now", 14 if before else 20) + (_bar(before, "before", 29) if before else "")
        figure = f"<b>{percent(rate.rate)}</b>" if rate.cases else "not scored"
        figure += f"<small>was {percent(before.rate)}</small>" if before and before.cases else ""
        counts = f"{rate.passed:,} of {rate.passed + rate.failed + rate.errors:,}"
        counts += f", {_count(rate.errors, 'error')}" if rate.errors else ""
        rows.append(
            f'<tr><th scope="row">{_isolated(name)}<small>{counts}</small></th>'
            f'<td class="plot"><svg role="img" aria-label="{_interval(rate)}">{bars}</svg></td>'
            f'<td>{figure}</td><td class="wide">{_interval(rate) if rate.cases else ""}</td></tr>'
        )
    axis = "".join(f"<span>{tick}%</span>" for tick in (0, 50, 100))
    return (
        f'<table><thead><tr><th>Check</th><th class="plot"><div class="axis">{axis}</div></th><th>Rate</th>'
        f'<th class="wide">95% interval</th></tr></thead><tbody>{"".join(rows)}</tbody></table>'
        '<p class="note">A dot is the pass rate, and its line is the 95% interval, which counts cases and not repeats.'
        f"{' Grey is the earlier run, over all of its cases.' if earlier else ''}</p>"
    )


def _bar(rate: Rate, kind: str, y: int) -> str:
    if not rate.cases:
        return ""
    line = f'<line x1="{rate.low:.2%}" x2="{rate.high:.2%}" y1="{y}" y2="{y}"/>'
    return f'<g class="{kind}">{line}<circle cx="{rate.rate:.2%}" cy="{y}" r="5"/></g>'


def _cases(report: Scoresheet, moved: dict[str, Move]) -> str:
    statuses = Counter(result.status for result in report.results)
    counts = {"all": f"{len(report.results):,}"} | {status: f"{count:,}" for status, count in statuses.items()}
    for direction, count in Counter(move.direction for move in moved.values()).items():
        # What moves is a case, with all of its repeats, while the other filters count attempts.
        counts[direction] = f"{count:,}" if report.overall.cases == len(report.results) else _count(count, "case")
    filters = "".join(
        f'<input type="radio" name="show" id="{kind}"{" checked" if kind == "all" else ""}>'
        f'<label for="{kind}">{label} <span>{counts[kind]}</span></label>'
        for kind, label in _FILTERS.items()
        if kind in counts
    )
    results = sorted(report.results, key=lambda result: _ORDER[result.status])
    rows = "\n".join(_case(result, report.label(result), moved.get(result.id)) for result in results)
    return f'{filters}<div class="cases">{rows}</div>'


def _case(result: Result, label: str, move: Move | None) -> str:
    direction = move.direction if move else ""
    fields = []
    if move:
        fields.append(("Changed", "".join(map(_change, move.checks))))
    texts = {
        "Input": result.input,
        "Expected": result.expected,
        "Tool calls": "\n".join(result.tool_calls) or None,
        "Output": result.output,
    }
    if move:
        texts["Earlier tool calls"] = "\n".join(move.earlier.tool_calls) or None
        texts["Earlier output"] = move.earlier.output
        texts["Earlier error"] = move.earlier.errors.get("target")
    fields += [(name, _block(text)) for name, text in texts.items() if text is not None]
    fields += [(name, _score(score)) for name, score in result.scores.items()]
    fields += [(name, _badge("error") + _block(error)) for name, error in result.errors.items()]
    listed = "".join(f"<dt>{_isolated(name)}</dt><dd>{value}</dd>" for name, value in fields)
    return (
        f'<details class="{result.status} {direction}"><summary>{_badge(result.status)}<b>{_isolated(label)}</b>'
        f'<span class="asked" dir="auto">{_own_text(result.input[:200])}</span>{_badge(direction) if move else ""}'
        f"</summary><dl>{listed}</dl></details>"
    )


def _change(change: CheckChange) -> str:
    return f"<p>{_isolated(change.name)}: {_outcomes(change.before)} before, {_outcomes(change.now)} now</p>"


def _outcomes(statuses: list[Status]) -> str:
    if len(statuses) == 1:
        return statuses[0]
    return f"{statuses.count('passed'):,} of {len(statuses):,} passed"


def _score(score: Score) -> str:
    shown = _badge("passed" if score.passed else "failed")
    if score.grade:
        shown += f" {_isolated(score.grade)}"
    elif score.value is not None:
        shown += f" Scored {score.value:g} on a scale from 0 to 1."
    if score.reason:
        shown += _block(score.reason)
    if score.rubric and not score.passed:
        shown += f'<div class="rubric"><small>Rubric</small>{_block(score.rubric)}</div>'
    return shown


def _badge(kind: str) -> str:
    return f'<span class="badge is-{kind}">{kind}</span>'
