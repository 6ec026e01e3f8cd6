"""The examples in the README and under docs/."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", (ROOT / page).read_text(), re.M | re.S)


def commands(page):
    """Each line of code that starts with the command's name."""
    text = page.read_text().replace("\\\n", " ")
    indented = re.findall(r"^    (shardwright .*)", text, re.M)
    fenced = "".join(re.findall(r"^```\w*\n(.*?)^```$", text, re.M | re.S))
    return indented + re.findall(r"^(?:\$ )?(shardwright .*)", fenced, re.M)
