"""The manual builds, its snippets run, its links lead somewhere, and its references are complete."""

import ast
import json
import pkgutil
import re
import runpy
import shutil
import sys
import textwrap

import pytest
from bs4 import BeautifulSoup
from support import ROOT, class_folders, profile, python

from stoker.cli import main

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
PUBLIC = json.loads((ROOT / "tests/stored/public.json").read_text())


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


SNIPPETS = {
    f"{page.stem}-{number}": code for page in PAGES for number, code in enumerate(blocks(page.read_text(), "python"))
}


@pytest.mark.parametrize("name", SNIPPETS)
def test_snippet(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    class_folders(tmp_path / "photos", each=5, size=(40, 50), suffix="jpg")
    if "runs/first" in SNIPPETS[name]:
        monkeypatch.setattr(sys, "argv", ["stoker", "train", "photos", "--epochs", "1", "--out", "runs/first"])
        with pytest.raises(SystemExit):
            main()
    names = {}
    exec(SNIPPETS[name], names)
    names.clear()


def test_both_sides_of_every_diff_are_python():
    for page in PAGES:
        for diff in blocks(page.read_text(), "diff"):
            for other in "+-":
                side = "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] != other)
                compile(textwrap.dedent(side), page.name, "exec")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The built pages. The build is strict: a broken link or anchor fails it, as does a page that `nav` lacks."""
    folder = tmp_path_factory.mktemp("site")
    done = python("-m", "mkdocs", "build", "--site-dir", folder, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return {
        page.relative_to(folder).with_suffix(".md").as_posix(): BeautifulSoup(page.read_text(), "html.parser")
        for page in folder.rglob("*.html")
    }


def test_the_site_loads_nothing_from_the_network(site):
    loaded = [tag.get("src") or tag["href"] for page in site.values() for tag in page.select("[src], link[href]")]
    assert loaded
    assert [url for url in loaded if "//" in url] == []


def test_what_the_readme_and_the_source_point_to_exists(site):
    readme = ROOT / "README.md"
    targets = {(readme, target) for target in re.findall(r"\]\((?!https?:)([^)]+)", readme.read_text())}
    code = [path for folder in ("src", "tests", "benchmarks", "examples") for path in (ROOT / folder).rglob("*.py")]
    for path in code:
        targets |= {(path, each) for each in re.findall(r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?", path.read_text())}
    for page in PAGES:
        targets |= {
            (page, each) for each in re.findall(r"\b(?:tests|benchmarks|examples)/[\w/]+\.py", page.read_text())
        }

    def exists(target):
        path, _, anchor = target.partition("#")
        return (ROOT / path).exists() and (not anchor or site[path.removeprefix("docs/")].find(id=anchor))

    assert [(path.name, target) for path, target in targets if not exists(target)] == []


def test_the_api_reference_has_every_public_name(site):
    shown = {tag["id"] for tag in site["reference/api.md"].select(".doc-heading")}

    def is_shown(name):
        """An inherited member is shown once, under the public class that it comes from."""
        owner, _, member = name.rpartition(".")
        bases = getattr(pkgutil.resolve_name(owner), "__mro__", ())
        return name in shown or any(f"{owner.rpartition('.')[0]}.{base.__name__}.{member}" in shown for base in bases)

    assert [name for name in PUBLIC if name.startswith("stoker.") and not is_shown(name)] == []


@pytest.mark.parametrize("command", [name for name in PUBLIC if name.startswith("stoker ")])
def test_the_command_reference_has_every_flag(command, site):
    table = site["reference/commands.md"].find(id=command.replace(" ", "-")).find_next("table")
    shown = {word.strip(",") for code in table.select("td:first-child code") for word in code.text.split()}
    hidden = {"--pretrained-name"}  # it carries the name that follows --pretrained
    assert {flag for flag in PUBLIC[command] if flag.startswith("-")} - hidden <= shown


def names_in(node):
    """The names that an expression may give, apart from those that it only compares with."""
    match node:
        case ast.Constant(str(name)):
            return {name}
        case ast.IfExp():
            return names_in(node.body) | names_in(node.orelse)
        case ast.JoinedStr([ast.Constant("keras-"), _, ast.Constant(end)]):
            return {f"keras-{method}{end}" for method in ("fit", "predict")}
    return set()


def finding_names():
    names = set()
    for path in [*(ROOT / "src/stoker/diagnose").rglob("*.py"), *(ROOT / "src/stoker/train").rglob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Call(ast.Name("Claim" | "Cause" | "Finding" | "Note"), arguments, keywords):
                    names |= names_in([*arguments, *(each.value for each in keywords if each.arg == "name")][0])
                case ast.Dict(keys, values):  # the trainer's findings
                    fields = {name: value for key, value in zip(keys, values, strict=True) for name in names_in(key)}
                    if {"name", "cause", "fix"} <= fields.keys():
                        names |= names_in(fields["name"])
                case ast.Constant(str(text)) if "diagnose" in path.parts and re.fullmatch(r"[a-z]+(-[a-z]+)+", text):
                    names.add(text)  # a name that reaches its finding through a variable
    return names | {"hot"}  # as does this one, which has no hyphen to be known by


def test_every_finding_is_explained():
    explained = re.findall(r"^### (.*)", (DOCS / "reference/findings.md").read_text(), re.MULTILINE)
    assert sorted(explained) == sorted(finding_names())


@pytest.fixture
def walkthrough():
    return runpy.run_path(ROOT / "examples/walkthrough/remake.py")["versions"]()


def test_the_walkthrough_quotes_its_script_and_its_fixes_apply(walkthrough):
    assert blocks((DOCS / "start/walkthrough.md").read_text(), "text")[0] in walkthrough[0]
    assert len(set(walkthrough)) == 4


@pytest.mark.slow
def test_the_walkthroughs_script_runs_before_and_after_its_fixes(walkthrough, tmp_path):
    assert python(ROOT / "examples/walkthrough/make_photos.py", cwd=tmp_path).returncode == 0
    slow = profile(tmp_path, walkthrough[0], "--max-steps", 8).report
    assert "garbage-collection-call" in [finding["name"] for finding in slow["findings"]]
    shutil.rmtree(tmp_path / "run")
    fast = profile(tmp_path, walkthrough[-1])
    assert (fast.returncode, fast.report["steps"]) == (0, 24)
