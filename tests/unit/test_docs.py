import re

from tests.support.cli import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert broken == []


def test_the_security_page_names_files_and_tests_that_exist():
    page = (REPOSITORY / "docs/security.md").read_text()
    written = "".join(path.read_text() for path in (REPOSITORY / "tests").rglob("test_*.py"))
    tests, files = re.findall(r"`(test_\w+)`", page), re.findall(r"`([\w/]+\.py)`", page)
    assert tests and files
    assert [name for name in tests if f"def {name}(" not in written] == []
    assert [name for name in files if not (REPOSITORY / "sbx" / name).exists()] == []


def test_the_architecture_page_names_files_that_exist():
    files = re.findall(r"`([\w/]+\.py)`", (REPOSITORY / "docs/architecture.md").read_text())
    assert files
    assert [name for name in files if not (REPOSITORY / "sbx" / name).exists()] == []
