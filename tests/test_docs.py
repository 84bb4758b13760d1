"""The docs' Python examples run and print what they say, and every link in or to the docs leads somewhere."""

import io
import re
import sys
import tokenize

import pytest

from scorer.prompts import ModelError
from tests.tools import ROOT, missing

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), ROOT / "bench/README.md"]
_EXAMPLE = re.compile(r"^( *)```py(?:thon)?\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def program_of(page):
    """Join a page's examples into one program, in which each line has the number that it has on the page."""
    lines = []
    for example in _EXAMPLE.finditer(page):
        lines += [""] * (page.count("\n", 0, example.start(2)) - len(lines))
        lines += [line.removeprefix(example[1]) for line in example[2].splitlines()]
    return "\n".join(lines)


def run_examples(page, name):
    """Run a page's examples. A comment that ends a line with `print(` must be what that line prints."""
    program, printed = program_of(page), {}

    def record(*values, **options):
        print(*values, **options, file=printed.setdefault(sys._getframe(1).f_lineno, io.StringIO()))

    exec(compile(program, name, "exec"), {"__name__": "__main__", "print": record})
    for token in tokenize.generate_tokens(io.StringIO(program).readline):
        if token.type == tokenize.COMMENT and "print(" in token.line[: token.start[1]]:
            output = printed.get(token.start[0], io.StringIO()).getvalue()
            assert output.strip() == token.string.removeprefix("#").strip(), f"{name}:{token.start[0]}"


def _name(path):
    return str(path.relative_to(ROOT))


@pytest.mark.parametrize("path", [path for path in PAGES if program_of(path.read_text())], ids=_name)
def test_examples(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        run_examples(path.read_text(), str(path))
    except ModelError as error:
        missing(f"an example's tokenizer could not be loaded: {error}")


def test_a_wrong_example_is_noticed():
    assert any(program_of(path.read_text()) for path in PAGES)
    page = "Text\n\n```python\nx = 1\n```\n\n1. More\n\n   ```python\n   print(x, '#')  # {}\n   ```\n"
    run_examples(page.format("1 #"), "page")
    with pytest.raises(AssertionError, match="page:10"):
        run_examples(page.format("2 #"), "page")


def _anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def _leads_nowhere(link, folder, page=None):
    name, _, anchor = link.partition("#")
    target = folder / name if name else page
    return not target.exists() or bool(anchor and anchor not in _anchors(target))


@pytest.mark.parametrize("path", [*PAGES, *sorted(ROOT.glob("tests/**/README.md"))], ids=_name)
def test_links(path):
    prose = re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose)
    assert [link for link in links if _leads_nowhere(link, path.parent, path)] == []


def test_the_pages_that_code_alerts_and_the_chart_name_exist():
    folders = ("scorer", "extproc", "fleetsim", "bench", "deploy", "envoy", "scripts", ".github")
    files = [*ROOT.glob("*"), *(path for folder in folders for path in (ROOT / folder).rglob("*"))]
    links = [
        (_name(path), link)
        for path in files
        if path.is_file() and path.suffix != ".pyc"
        for link in re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", path.read_text(errors="replace"))
    ]
    assert "deploy/prometheus/alerts.yaml" in dict(links)
    assert [(name, link) for name, link in links if _leads_nowhere(link, ROOT)] == []
