import pytest
from browser import chromium, page  # noqa: F401


@pytest.fixture
def show(page, tmp_path):  # noqa: F811
    """Open a page's text in the browser, from a file."""

    def show(html):
        (tmp_path / "page.html").write_text(html, encoding="utf-8")
        page.goto((tmp_path / "page.html").as_uri())
        return page

    return show
