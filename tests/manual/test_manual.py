"""Every Python block of the README and the manual, and every notebook, runs with no warning.

A `text` block that follows a Python block is what that prints.
"""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(
    r"^( *)```python\n(.*?)^\1```(?:\n\n\1```text\n(.*?)^\1```)?", re.MULTILINE | re.DOTALL
)
END_OF_BLOCK = "\f"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NO_WARNINGS = "import statevar, warnings; warnings.simplefilter('error', statevar.StateWarning)"


def blocks_of(page):
    """The code of each, and its output if that is shown."""
    found = BLOCK.finditer(page.read_text("utf-8"))
    return [(textwrap.dedent(match[2]), textwrap.dedent(match[3] or "")) for match in found]


def lines_of(text):
    return [line.rstrip() for line in text.strip().splitlines()]


@pytest.mark.parametrize("page", list(filter(blocks_of, PAGES)), ids=lambda page: page.name)
def test_page(page, tmp_path):
    script, blocks = tmp_path / "page.py", blocks_of(page)
    parts = (f"{code}\nprint({END_OF_BLOCK!r})\n" for code, _ in blocks)
    script.write_text(f"{NO_WARNINGS}\n{''.join(parts)}", "utf-8")
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for (_, shown), printed in zip(blocks, result.stdout.split(END_OF_BLOCK), strict=False):
        assert lines_of(printed) == lines_of(shown) or not shown


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.name)
def test_notebook(path, tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(NO_WARNINGS))
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=300)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
