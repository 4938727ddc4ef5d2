"""Write docs/api.md from the docstrings."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

OUTPUT_FILE = Path(__file__).parents[1] / "docs" / "api.md"
MODULES = ("jaxsvm", "jaxsvm.kernels", "jaxsvm.functional", "jaxsvm.theory", "jaxsvm.plot")
METHODS = (
    *("fit", "predict", "decision_function", "predict_proba", "score_samples"),
    *("from_estimator", "from_kernel", "plot"),
)
# A NumPy-style section ends at the next underlined title, and an entry at the next unindented line.
ATTRIBUTES_SECTION = re.compile(r"^Attributes\n-+\n(.*?)(?=\n\n[\w ]+\n-{3,}\n|\Z)", re.M | re.S)
ATTRIBUTE_ENTRY = re.compile(r"^(?P<name>\S[^:\n]*?)(?: :.*)?$(?:\n+ .*)*", re.M)
TRAILING_SECTIONS = re.compile(r"(?=\n\n(?:See Also|Notes|References|Examples)\n-{3,}\n)")


def format_signature(member: Any) -> str:
    """Format a callable's parameters and defaults, without their annotations."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(member).parameters.items()
        if name != "self"
    ]
    return str(inspect.Signature(parameters))


def get_summary(member: Any) -> str:
    return (inspect.getdoc(member) or "").splitlines()[0]


def build_docstring(member: Any) -> str:
    """Return the docstring, with the Attributes entries of the member's jaxsvm base classes.

    The most derived class's entry for a name takes precedence. Private names are omitted.
    """
    docstring = inspect.cleandoc(member.__doc__)
    bases = [
        base for base in getattr(member, "__mro__", [])[1:] if base.__module__.startswith("jaxsvm")
    ]
    entries: dict[str, str] = {}
    for owner in (member, *bases):
        section = ATTRIBUTES_SECTION.search(inspect.cleandoc(owner.__doc__ or ""))
        for attribute in ATTRIBUTE_ENTRY.finditer(section[1] if section else ""):
            entries.setdefault(attribute["name"], attribute[0].rstrip())
    if not (public := [text for name, text in entries.items() if not name.startswith("_")]):
        return docstring
    position = ATTRIBUTES_SECTION.search(docstring)
    if position:
        before, after = docstring[: position.start()], docstring[position.end() :]
    else:
        before, *trailing = TRAILING_SECTIONS.split(docstring, maxsplit=1)
        before, after = f"{before}\n\n", "".join(trailing)
    return before + "\n".join(["Attributes", "----------", *public]) + after


def format_entry(name: str, member: Any) -> Iterator[str]:
    """Yield the paragraphs that describe a class or a function."""
    summary, _, body = build_docstring(member).partition("\n\n")
    yield from (f"### `{name}`", summary)
    call = "" if hasattr(member, "__members__") else f"{name}{format_signature(member)}\n\n"
    if text := (textwrap.fill(call, 100, subsequent_indent="    ") + "\n\n" + body).strip():
        yield f"```text\n{text}\n```"
    methods = {method: getattr(member, method) for method in METHODS if hasattr(member, method)}
    lines = (
        f"- `{method}{format_signature(function)}`: {get_summary(function)}"
        for method, function in methods.items()
    )
    if methods:
        yield "\n".join(lines)


def build_page() -> str:
    """Build the Markdown of the API reference."""
    paragraphs = ["# API reference", "Built from the docstrings by `scripts/api_reference.py`."]
    for module in map(import_module, MODULES):
        paragraphs += [f"## `{module.__name__}`", get_summary(module)]
        for name in module.__all__:
            if not inspect.ismodule(member := getattr(module, name)):
                paragraphs += format_entry(name, member)
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    OUTPUT_FILE.write_text(build_page(), "utf-8")
