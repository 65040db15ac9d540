"""Every Python block of the README and the manual, and every notebook, runs with no warning."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NO_WARNINGS = "import statevar, warnings; warnings.simplefilter('error', statevar.StateWarning)"


def code_of(page):
    return "\n".join(textwrap.dedent(m[2]) for m in BLOCK.finditer(page.read_text("utf-8")))


@pytest.mark.parametrize("page", filter(code_of, PAGES), ids=lambda page: page.name)
def test_page(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text(f"{NO_WARNINGS}\n{code_of(page)}", "utf-8")
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.name)
def test_notebook(path, tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(NO_WARNINGS))
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=300)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
