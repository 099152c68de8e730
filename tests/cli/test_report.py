"""report=FILE.html, in a real browser."""

import shutil
from pathlib import Path

import pytest

from ckconf.policy import format_size
from tests.cli.conftest import TINY, write

pytestmark = pytest.mark.slow
MARKUP = "<img> $x^ & _y"


@pytest.fixture
def page():
    pytest.importorskip("matplotlib")
    api = pytest.importorskip("playwright.sync_api")
    with api.sync_playwright() as playwright:
        executable = shutil.which("chromium") or playwright.chromium.executable_path
        if not Path(executable).exists():
            pytest.skip("needs Chromium")
        browser = playwright.chromium.launch(executable_path=executable)
        yield browser.new_page(viewport={"width": 1200, "height": 900})
        browser.close()


def test_the_page_stands_alone_and_shows_the_figures(ckconf, page):
    write(f"{MARKUP}.yaml", "defaults: [selective]\ndescription: '</summary><i>slanted</i>'")
    names = ("none", "full", "every_other", f"{MARKUP}.yaml")
    options = ("ckpt.validate.budget=4MiB", "report=out/page.html", "format=json")
    policies = ckconf("compare", *names, *TINY, *options).json["policies"]

    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(address := Path("out/page.html").absolute().as_uri())
    assert requested == [address]
    assert page.locator("script, img, i").count() == 0
    assert "</summary><i>slanted</i>" in page.locator("#policies").inner_text()

    for row, policy in zip(page.locator("#summary tbody tr").all_inner_texts(), policies, strict=True):
        assert policy["name"] in row and format_size(policy["estimated_peak_bytes"]) in row
        assert ("fits" in row) == policy["fits"]
    for chart in ("#timeline", "#tradeoff", "#kinds"):
        assert page.locator(f"{chart} svg").bounding_box()["height"] > 200
        assert {policy["name"] for policy in policies} <= set(
            page.locator(f"{chart} text").all_text_contents()
        )
    assert "budget, 4.00 MiB" in page.locator("#timeline text").all_text_contents()

    even, odd = (page.locator("#tree tr", has_text=name).locator("td.mode") for name in ("{0,2}", "{1,3}"))
    assert even.all_inner_texts()[:3] == ["full", "full", "selective"]
    assert odd.all_inner_texts()[:3] == ["full", "", "selective"]
    assert (
        len(set(odd.evaluate_all("cells => cells.map(cell => getComputedStyle(cell).backgroundColor)"))) == 3
    )

    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390
