"""Every Python block of the README and the manual, and every notebook, runs with no warning.

What a block prints must be the `text` block that follows it, in which `...` stands for anything.
"""

import doctest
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


def matches(shown, printed):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    return doctest.OutputChecker().check_output(shown, printed, flags)


@pytest.mark.parametrize("page", list(filter(blocks_of, PAGES)), ids=lambda page: page.name)
def test_page(page, tmp_path):
    script, blocks = tmp_path / "page.py", blocks_of(page)
    parts = (f"{code}\nprint({END_OF_BLOCK!r})\n" for code, _ in blocks)
    script.write_text(f"{NO_WARNINGS}\n{''.join(parts)}", "utf-8")
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for (_, shown), printed in zip(blocks, result.stdout.split(END_OF_BLOCK), strict=False):
        assert matches(shown, printed), printed


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.name)
def test_notebook(path, tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(NO_WARNINGS))
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=300)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")


def test_the_example_in_the_readme_runs_twice(tmp_path):
    ((code, _),) = blocks_of(ROOT / "README.md")
    for _ in range(2):
        subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
