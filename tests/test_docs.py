"""The docs' snippets run, their commands parse, and their links lead somewhere."""

import re
import shlex

import pytest

from diffusion.experiments import cli, load_config
from diffusion.experiments.config import override
from diffusion.solvers import SOLVERS
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_snippets_run(page, tmp_path, monkeypatch, request):
    code, solvers = "\n".join(blocks(page, "python")), set(SOLVERS)
    if "google/" in code:
        request.getfixturevalue("cifar")
    monkeypatch.chdir(tmp_path)
    try:
        exec(compile(code, page.name, "exec"), {})
    finally:
        for added in set(SOLVERS) - solvers:
            del SOLVERS[added]


@each_page
def test_commands_name_real_configs_and_keys(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for line in "\n".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        for name in (word.removeprefix("--config=") for word in words if "--config=" in word):
            override(load_config(name), cli._overrides([w for w in words if "--config." in w]))


@each_page
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
