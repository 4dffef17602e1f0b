"""Every link within the project leads somewhere."""

from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import PAGES, README, anchors, links


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_relative_links_and_their_anchors_resolve(page):
    def resolves(link):
        target = page.parent / unquote(link.path) if link.path else page
        return target.exists() and (not link.fragment or unquote(link.fragment) in anchors(target))

    assert [x.geturl() for x in map(urlsplit, links(page)) if not (x.scheme or resolves(x))] == []


def test_the_readme_links_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(links(README))
