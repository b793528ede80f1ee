import re
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted(str(path.relative_to(ROOT)) for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")))
FENCE = re.compile(r"^```(\w*) ?(\S*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Page:
    path: Path

    @property
    def blocks(self):
        """Each block's language, the name of the file that it is to be saved as, and its text."""
        return FENCE.findall(self.path.read_text(encoding="utf-8"))

    @property
    def prose(self):
        return FENCE.sub("", self.path.read_text(encoding="utf-8"))

    def save_files(self, folder):
        for _, name, text in self.blocks:
            if name:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_text(text, encoding="utf-8")


@pytest.fixture
def page_at():
    return lambda name: Page(ROOT / name)


@pytest.fixture(params=PAGES)
def page(request, page_at):
    return page_at(request.param)
