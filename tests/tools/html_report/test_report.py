"""The page of `partita explain --html`. The full tests drive it in Chromium."""

import json
import re
import shutil
from pathlib import Path

import pytest

from partita_tools.html_report.hierarchy import MAX_MEMBERS
from tests.support.fake_providers import make_fake_provider
from tests.support.graphs import GraphBuilder
from tests.support.models import CHAIN, parse_model

MARKUP = "</script><!--<img src=x onerror=\"document.title='run'\"> $data"
BROWSER_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture
def write_page(cli, install_provider):
    def write_report(model, supported_paths=()):
        install_provider(make_fake_provider("FakeExecutionProvider", set(supported_paths)))
        assert cli("explain model.onnx --provider fake --html page.html", model).startswith("Nodes:")
        return Path("page.html").resolve()

    return write_report


def read_embedded_data(path):
    text = path.read_text(encoding="utf-8")
    return json.loads(re.search(r'type="application/json">(.*?)</script>', text)[1])


def build_model_with_markup_names():
    model = parse_model(CHAIN)
    model.graph.node[2].name = model.graph.node[2].output[0] = model.graph.output[0].name = MARKUP
    return model


def build_residual_chain(node_count):
    g = GraphBuilder()
    x = g.add_input("x", [4])
    for _ in range(node_count // 4):
        x = g.Add(g.Mul(g.Neg(x), g.Tanh(x)), x)
    return g.build_model(x)


def test_name_cannot_close_script_element(write_page):
    path = write_page(build_model_with_markup_names(), {"first"})
    assert "<img" not in path.read_text(encoding="utf-8")
    last = read_embedded_data(path)["nodes"][2]
    assert (last["name"], last["refusals"]) == (MARKUP, [["Fake", "not on its list"]])


def test_edges_cross_functions_and_subgraphs(write_page):
    model = """(float[n] x, bool c) => (float[n] y) {
        [start] a = Abs(x)
        [call] b = local.Flip(a)
        [if] y = If(c) <then_branch = t () => (p) { [up] p = Exp(b) },
                        else_branch = e () => (q) { [down] q = Log(b) }>
    }
    <domain: "local", opset_import: ["": 21]> Flip (x) => (y) { [neg] y = Neg(x) }"""
    nodes = read_embedded_data(write_page(model))["nodes"]
    assert [(node["name"], node["sources"]) for node in nodes] == [
        ("start", []),
        ("call/neg", [0]),
        ("call", [0, 1]),
        ("if/then_branch/up", [2]),
        ("if/else_branch/down", [2]),
        ("if", [3, 4]),
    ]


def test_every_node_is_in_one_bounded_group(write_page):
    def iterate_leaves(group):
        assert len(group["members"]) <= MAX_MEMBERS
        for member in group["members"]:
            yield from [member] if isinstance(member, int) else iterate_leaves(member)

    data = read_embedded_data(write_page(build_residual_chain(600), {f"Neg_{n}" for n in range(0, 200, 4)}))
    assert sorted(iterate_leaves(data)) == list(range(600))


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        pytest.fail("these tests need Chromium on PATH, such as Debian's package chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=BROWSER_FLAGS)


@pytest.fixture
def visit(browser, write_page):
    """A function that opens a model's report. Teardown checks that it fetched nothing and logged no error."""
    page, errors = browser.new_page(), []
    page.on("pageerror", errors.append)
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or errors.append(request))

    def open_page(model, supported_paths=()):
        page.goto(write_page(model, supported_paths).as_uri())
        return page

    yield open_page
    page.close()
    assert errors == []


@pytest.mark.full
def test_nodes_are_colored_collapsible_and_escaped(visit):
    page = visit(build_model_with_markup_names(), {"first"})
    boxes = page.locator(".node")
    colours = boxes.evaluate_all("boxes => boxes.map(box => getComputedStyle(box).borderColor)")
    assert colours[0] != colours[1] == colours[2]
    tops = [box.bounding_box()["y"] for box in boxes.all()]
    assert tops == sorted(set(tops))

    boxes.last.click()
    assert page.inner_text("#details h2") == MARKUP
    assert "Fake: not on its list" in page.inner_text("#details")
    assert (page.locator("img").count(), page.title()) == (0, "model.onnx - Partita")

    page.click(".heading")
    assert (boxes.count(), page.locator(".folded.selected").count()) == (1, 1)
    page.click(".folded")
    page.click("#reasons .entry")
    assert page.locator(".node.found").count() == 2


@pytest.mark.full
@pytest.mark.parametrize("supported_paths", [(), range(0, 5000, 4)], ids=["one region", "2500 regions"])
def test_search_in_large_graph_draws_few_boxes(visit, supported_paths):
    page = visit(build_residual_chain(5000), {f"Neg_{number}" for number in supported_paths})
    assert 0 < page.locator(".box").count() <= 120
    page.fill("#search", "tanh_4321")
    assert page.inner_text("#results h2") == "1 found"
    assert page.locator(".folded.found").count() == 1
    page.press("#search", "Enter")
    box = page.locator(".node.selected").bounding_box()
    assert 0 < box["y"] < page.viewport_size["height"] and page.locator(".box").count() < 250
    page.click("#zoom-out")
    assert page.locator(".node.selected").bounding_box()["width"] == pytest.approx(box["width"] / 1.25, abs=1)
    page.click("#unfold")
    assert page.locator(".node").count() == 5000


@pytest.mark.full
def test_model_without_nodes_renders(visit):
    page = visit("(float[n] x) => (float[n] x) {}")
    assert (page.inner_text("h1"), page.locator(".box").count()) == ("model.onnx", 0)
