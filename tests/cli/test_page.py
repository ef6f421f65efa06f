"""`einfuse explain --html`. The tests in a browser need Chromium, its driver and Selenium."""

import os
import re
import shutil

import numpy as np
import onnx
import pytest
from support import onnx_model
from typer.testing import CliRunner

from einfuse._cli.main import app
from einfuse._cli.page import document

NAME = "</title></pre></svg><script>document.title='taken'</script><img src=x>\"&amp;"
W = np.random.default_rng(0).standard_normal((256, 256), np.float32)
# Four products in a diamond, of which the two in the middle share their code.
DIAMOND = """(float[256,256] x) => (float[256,256] y) {
    a = MatMul(x, w) b = MatMul(u, a) c = MatMul(v, a) y = MatMul(b, c) }"""


def write_page(model, folder, *options):
    onnx.save(model, folder / "model.onnx")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(document, "_SECONDS", 0)
        arguments = ["explain", str(folder / "model.onnx"), "--html", str(folder / "page.html"), *options]
        assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    return folder / "page.html"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    model = onnx_model(DIAMOND, w=W, u=-W, v=2 * W)
    model.graph.node[0].name = model.graph.node[0].input[0] = model.graph.input[0].name = NAME
    return write_page(model, tmp_path_factory.mktemp("page"))


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for argument in [
        "--headless",
        "--window-size=1400,900",
        *["--no-sandbox"] * (os.name == "posix" and os.geteuid() == 0),
    ]:
        options.add_argument(argument)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def find(browser, selector):
    return browser.find_elements("css selector", selector)


def test_the_page_stands_alone_and_names_are_escaped(page):
    text = page.read_text("utf-8")
    assert "<script" not in text and "<img" not in text and "&lt;script&gt;" in text
    assert not re.search(r'href="[^#]|url\(|@import|<link', text)


def test_the_graph_joins_writers_to_readers(tmp_path):
    text = """(float[300,400] x) => (float[400] y) <int64[1] rows = {0}, int64[1] columns = {1}> {
        a = ReduceSum(x, rows) s = Sub(x, a) b = ReduceMax(s, columns) t = Mul(x, b) u = Add(t, a)
        y = ReduceMin<keepdims=0>(u, rows) }"""
    html = write_page(onnx_model(text), tmp_path, "--target", "cpu:neoverse-n1", "--threads", "1").read_text("utf-8")
    assert re.findall(r'data-ends="(\d) (\d)"', html) == [("0", "1"), ("0", "2"), ("1", "2")]


@pytest.mark.parametrize(
    ("graph", "options", "wanted"),
    [
        ("(float[9] x) => (float[9] y) { y = Exp(x) }", ["--target", "opencl"], "timed only if"),
        ("(int32[9] x) => (int32[9] y) { y = Neg(x) }", [], "No kernel does floating-point"),
        ("(float[0] x) => (float[0] y) { y = Exp(x) }", [], "<dd>0</dd>"),
        ("(float[90] x) => (int64[1,?] y) { y = NonZero(x) }", [], "The largest arena"),
    ],
    ids=["gpu", "integers", "empty", "parts"],
)
def test_models_that_lack_a_part_of_the_page(graph, options, wanted, tmp_path):
    assert wanted in write_page(onnx_model(graph), tmp_path, *options).read_text("utf-8")


def test_a_browser_shows_names_as_text_and_fetches_nothing(browser, page):
    browser.get(page.as_uri())
    assert browser.title == "model.onnx - einfuse" and not find(browser, "script, img")
    assert find(browser, "header p")[0].text == f"{NAME} float32[256, 256]"
    assert not browser.execute_script("return performance.getEntriesByType('resource')")
    assert not browser.get_log("browser")


def test_kernels_are_listed_by_time_and_the_charts_lie_within_their_frames(browser, page):
    browser.get(page.as_uri())
    shares = [float(cell.text.rstrip("%")) for cell in find(browser, "summary span:nth-child(4)")]
    assert shares == sorted(shares, reverse=True) and sum(shares) == pytest.approx(100, abs=0.5)
    assert len(find(browser, "#graph .node")) == len(shares) >= len(find(browser, "#roofline .point")) >= 4
    for section, mark in [("#graph", ".edge"), ("#roofline", ".point"), ("#arena", ".buffer")]:
        frame, boxes = find(browser, f"{section} svg")[0].rect, [x.rect for x in find(browser, f"{section} {mark}")]
        assert len(boxes) >= 3
        for box, (start, length) in [(box, side) for box in boxes for side in [("x", "width"), ("y", "height")]]:
            assert frame[start] <= box[start] <= box[start] + box[length] <= frame[start] + frame[length]


def test_a_click_in_the_graph_opens_the_kernel(browser, page):
    browser.get(page.as_uri())
    assert not find(browser, "#kernel-0")[0].is_displayed()
    find(browser, "#graph text")[0].click()
    expression, schedule, code = (block.text for block in find(browser, "#kernel-0 pre"))
    assert "sum of" in expression and "vectorize" in schedule and "define i32 @" in code
    assert f"MatMul '{NAME}'" in find(browser, "#kernel-0 p")[0].text


def test_a_narrow_window_needs_no_scrolling_sideways(browser, page):
    browser.set_window_size(500, 900)
    try:
        browser.get(page.as_uri())
        assert browser.execute_script("return document.documentElement.scrollWidth <= window.innerWidth")
    finally:
        browser.set_window_size(1400, 900)
