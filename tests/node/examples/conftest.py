from tests.hosting.console.conftest import browser, page

__all__ = ["browser", "page"]
