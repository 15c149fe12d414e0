"""Splits a docstring into what describes each parameter and all the rest, which the model reads as it was written."""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from roundel.tools.callables import PARTIALS, layers_of

_TITLE = r"(?:(?:Keyword|Other)[ ])?(?:Args|Arguments|Parameters|Params)"
_INDENTED = r"(?:\n*^(?P=indent)[ \t]+\S.*\n?)"
_NUMPY_ENTRY = rf"\n*^(?!.*\n-{{3}})\**\w+(?:,[ ]*\w+)*(?:[ ]*:.*)?$\n?{_INDENTED}*"
# Each style's parameter section, and the heading that docstring-parser knows it by.
_SECTIONS = {
    "GOOGLE": (rf"^(?P<indent>[ \t]*){_TITLE}:[ \t]*\n(?P<entries>{_INDENTED}+)", "Args:\n"),
    "NUMPYDOC": (
        rf"^(?P<indent>){_TITLE}[ \t]*\n-{{3,}}[ \t]*\n(?P<entries>(?:{_NUMPY_ENTRY})+)",
        "Parameters\n----------\n",
    ),
    "REST": (rf"^(?P<indent>)(?P<entries>:(?:param|parameter|arg|argument|key|keyword)[ ].*\n?{_INDENTED}*)", ""),
    "EPYDOC": (rf"^(?P<indent>)(?P<entries>@(?:param|keyword)[ ].*\n?{_INDENTED}*)", ""),
}
_TYPE_LINE = re.compile(r"^[:@]type \w+:.*\n?", re.MULTILINE)


class Described(NamedTuple):
    """What a function's docstring says."""

    description: str
    parameters: dict[str, str]


def describe(function: Any, names: Collection[str]) -> Described:
    """`names` are all the function's parameters, the hidden ones too. What is said of anything else stays as text."""
    texts = []
    parameters: dict[str, str] = {}
    for docstring in _docstrings(function):
        text, found = _take_out_parameters(docstring, names)
        parameters |= found
        text = _TYPE_LINE.sub("", text)
        texts.append(re.sub(r"\n{3,}", "\n\n", text).strip())
    return Described("\n\n".join(filter(None, texts)), parameters)


def _take_out_parameters(docstring: str, names: Collection[str]) -> Described:
    parameters: dict[str, str] = {}
    for style, (pattern, heading) in _SECTIONS.items():
        sections = list(re.finditer(pattern, docstring, re.MULTILINE | re.IGNORECASE))
        for section in reversed(sections):  # so that cutting one out does not move the others
            entries = _entries(style, heading, section["entries"])
            known = {name: text for name, text in entries.items() if name in names}
            if known:
                parameters |= known
                rest = "".join(f"{name}: {text}\n" for name, text in entries.items() if name not in known)
                docstring = docstring[: section.start()] + rest + docstring[section.end() :]
    return Described(docstring, parameters)


def _entries(style: str, heading: str, text: str) -> dict[str, str]:
    import docstring_parser

    if style == "GOOGLE":
        text = textwrap.indent(textwrap.dedent(text), "    ")
    try:
        parsed = docstring_parser.parse(f"Title.\n\n{heading}{text}", docstring_parser.DocstringStyle[style])
    except (docstring_parser.ParseError, IndexError, ValueError):
        return {}
    entries = {}
    for entry in parsed.params:
        for name in entry.arg_name.split(","):
            entries[name.strip(" -*`")] = (entry.description or "").strip()
    return entries


def _docstrings(function: Any) -> Iterator[str]:
    """The outermost docstring. An object's or a class's comes with that of the method which does the work."""
    for layer in layers_of(function):
        if isinstance(layer, PARTIALS):
            docstring = vars(layer).get("__doc__")
        elif inspect.isroutine(layer) or hasattr(layer, "__wrapped__"):
            docstring = layer.__doc__ or _inherited(layer)
        else:
            yield _cleaned(_class_docstring(layer))
            docstring = None
            if isinstance(layer, type) and inspect.isfunction(vars(layer).get("__init__")):
                docstring = vars(layer)["__init__"].__doc__
        if docstring:
            yield _cleaned(docstring)
            return


def _inherited(method: Any) -> str | None:
    """The docstring of the method that this one overrides."""
    if inspect.ismethod(method):
        for base in type(method.__self__).__mro__:
            overridden = vars(base).get(getattr(method, "__name__", ""))
            if inspect.isfunction(overridden) and overridden.__doc__:
                return overridden.__doc__
    return None


def _class_docstring(value: Any) -> str:
    kind = value if isinstance(value, type) else type(value)
    docstring: str = value.__doc__ or ""
    # A dataclass without one is given its signature, with the defaults.
    if dataclasses.is_dataclass(kind) and docstring.startswith(f"{kind.__name__}("):
        return ""
    return docstring


def _cleaned(docstring: str) -> str:
    """The docstring without its margin. Entries under a heading on the first line stay indented."""
    first, _, rest = inspect.cleandoc(docstring).partition("\n")
    if re.fullmatch(f"{_TITLE}:", first.strip()) and not rest.startswith(" "):
        entries, gap, after = rest.partition("\n\n")
        rest = textwrap.indent(entries, "    ") + gap + after
    return f"{first}\n{rest}\n"
