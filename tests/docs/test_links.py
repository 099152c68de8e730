import re

from ckconf.jobs.settings import setting_names
from tests.docs.pages import PAGES, REPOSITORY, each_page, prose


def links(page):
    """The (file, anchor) of each link within the repository."""
    targets = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in targets]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_resolve(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_every_page_is_linked_from_another():
    linked = {file for page in PAGES for file, _ in links(page) if file != page}
    assert [page.name for page in PAGES[1:] if page not in linked] == []


def test_every_setting_is_documented():
    documented = set(re.findall(r"`([\w.]+)", prose(REPOSITORY / "docs/cli.md")))
    assert set(setting_names()) - documented == {"model.kind"}  # which `model=` sets
