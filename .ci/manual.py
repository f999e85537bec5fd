"""Checks the Markdown as a reader gets it: its links resolve, and its examples hide nothing."""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

FENCED = re.compile(r"^ *```(.*?)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def prose(page: Path) -> str:
    return FENCED.sub("", page.read_text())


def anchors(page: Path) -> set[str]:
    """The names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def faults(page: Path) -> Iterator[str]:
    for link in re.findall(r"\]\(((?!\w+:)[^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield f"the link to {link} is broken"
    for language, code in FENCED.findall(page.read_text()):
        if language.startswith("rust") and re.search(r"^ *#( |$)", code, re.MULTILINE):
            yield "an example has a line that only rustdoc hides"
        if re.search(r"cuda\(\d\)\.unwrap_or|cuda_if_available", code):
            yield "an example hides a missing GPU"


if __name__ == "__main__":
    pages = subprocess.check_output(["git", "ls-files", "*.md"], text=True).splitlines()
    report = [f"{page}: {fault}" for page in pages for fault in faults(Path(page))]
    sys.exit("\n".join(report) or None)
