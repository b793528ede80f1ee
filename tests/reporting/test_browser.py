import shutil

import pytest

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.mark.parametrize("width", [1280, 360])
def test_twelve_optimizers_figures_are_large_and_the_pointer_singles_one_out(browser, twelve, width):
    page = browser.new_page(viewport={"width": width, "height": 800})
    page.goto((twelve / "report.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("#table-results tbody tr").count() == 12
    figure = page.locator("#figure-training-curves-pydoc_gpt svg")
    assert min(width - 40, 480) <= figure.bounding_box()["width"] <= width
    figure.locator(".point:has(title:text-is('sophia')) use").last.hover(force=True)
    opacities = figure.locator(".point").evaluate_all("lines => lines.map(line => getComputedStyle(line).opacity)")
    assert (opacities.count("1"), len(opacities) > 10) == (1, True)


@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_opens_alone_with_no_error_no_request_and_no_overflow(browser, reported, tmp_path, width):
    address = (tmp_path / "alone.html").as_uri()
    shutil.copy(reported / "report.html", tmp_path / "alone.html")
    page, messages, requests = browser.new_page(viewport={"width": width, "height": 800}), [], []
    page.on("console", lambda message: messages.append(message.text))
    page.on("pageerror", lambda error: messages.append(error))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address)

    assert not page.locator("#condition-4").is_visible()
    page.locator("#table-conditions-loss a", has_text="_$x$ [y] / rotated").click()
    page.locator("#condition-4").wait_for(state="visible")
    assert page.locator("#condition-4 svg text", has_text="Tuning by the loss rule").is_visible()
    assert page.locator("#figure-predicted-loss .point title").first.text_content().startswith("<b>& a_b% / plain: ")

    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert "=</svg>$x$" in page.locator("#figure-ranking-loss svg text").all_text_contents()
    assert page.locator("#table-conditions-loss td").first.inner_text() == "<b>& a_b% / plain"
    assert (messages, requests) == ([], [address])
