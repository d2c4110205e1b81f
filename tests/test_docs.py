"""The examples in the docs run, the links resolve, and every public name is documented."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import fields

from stack import Toprank
from stack.toprank import get_inherited_environment
from toprank.cli import COMMANDS
from toprank.cli.serving import serve
from toprank.problem import STATUS_BY_CODE
from toprank.rules.definition import Definition

ROOT = Path(__file__).parents[1]
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*/*.md")]


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_script(command, script, server, **variables):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = {
        **get_inherited_environment(),
        "PATH": path,
        "TOPRANK_URL": server.url,
        "TOPRANK_KEY": server.key,
        **variables,
    }
    result = subprocess.run([*command, script], env=variables, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def fresh_server():
    with Toprank(args=["--guests"]) as server:
        yield server


@pytest.mark.parametrize("guide", GUIDES, ids=lambda path: path.stem)
def test_guide_runs_from_top_to_bottom(guide, fresh_server, redis):
    redis.call("ZADD", "highscores", 10, "ana", 20, "bo")
    shell, python = ("\n".join(find_code_blocks(guide, language)) for language in ("sh", "python"))
    assert shell or python
    run_script(["sh", "-ec"], shell, fresh_server, OLD_REDIS=redis.url)
    run_script([sys.executable, "-c"], python, fresh_server)


def test_readme_example_ranks_a_score(fresh_server):
    (script,) = [block for block in find_code_blocks(ROOT / "README.md", "sh") if "curl" in block]
    output = run_script(["sh", "-ec"], script.replace("127.0.0.1:8080", fresh_server.address), fresh_server)
    assert '"entries":[{"rank":1,"player":"ana"' in output


@pytest.mark.parametrize("page", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_architecture_page_names_existing_files():
    text = (ROOT / "docs/architecture.md").read_text()
    paths = set(re.findall(r"`((?:engine|index|ingest|rules|server|store)/[\w/]+\.py)`", text))
    assert paths
    assert [path for path in paths if not (ROOT / "src/toprank" / path).exists()] == []


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("docs/operations.md", [option.opts[0] for option in serve.params]),
        ("docs/api.md", [*STATUS_BY_CODE, *(field.name for field in fields(Definition))]),
        ("README.md", list(COMMANDS)),
    ],
    ids=["settings", "codes and board fields", "commands"],
)
def test_public_names_are_documented(page, names):
    text = (ROOT / page).read_text()
    assert [name for name in names if f"`{name}`" not in text] == []
