"""The page and its pictures, also in Chromium; and `--baseline` through the command and pytest."""

import re
import shutil
from pathlib import Path

import pytest

from graphcheck.report import page, picture
from graphcheck.report.picture.call_order import CallOrder
from tests import cases
from tests.forking import command_in_forks

(HEADS,) = (case.source for case in cases.load("intent") if "two_heads" in case.name)
HOSTILE = "</pre><script>document.title='hacked'</script><img src=x>"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")

    def look(work, **options):
        """Playwright's threads and its event loop must be gone before the next test forks."""
        with playwright.sync_playwright() as driver:
            launched = driver.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
            work(launched.new_page(offline=True, **options), Path("page.html").resolve().as_uri())

    return look


def test_the_page_works_by_mouse_and_by_keyboard_and_keeps_names_as_text(project, browser):
    source = HEADS.replace("aux_loss", f"parts[{HOSTILE!r}]").replace("for step", "parts = {}\nfor step")
    assert command_in_forks(project(source, prelude=""), "run", "--html", "page.html").status == 0

    def work(page, address):
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(address)

        def lit():
            return [text.split()[0] for text in page.locator("th[scope=row].lit").all_inner_texts()]

        page.get_by_role("button", name="main_loss").hover()
        assert sorted(lit()) == ["model.classes", "model.neck"]
        page.get_by_role("button", name="main_loss").click()
        assert "main_loss = F.cross_entropy" in page.locator("mark:visible").inner_text()

        page.mouse.move(0, 0)
        page.keyboard.press("Tab")
        assert sorted(lit()) == ["model.depth", "model.neck"]
        page.keyboard.press("Enter")
        assert HOSTILE in page.locator("mark:visible").inner_text()

        colours = set()
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            colours.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(colours) == 2 and page.locator(".picture svg").count() == 2
        assert (page.title(), requests, errors) == ("graphcheck: train.py", [address], [])

    browser(work)


# The lowest contrast of any text in these elements, and the height of the smallest text in the pictures.
CONTRAST = """selector => {
    const canvas = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
    const light = colour => {
        canvas.fillStyle = colour;
        canvas.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(v => ((v / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    return Math.min(...[...document.querySelectorAll(selector)].map(element => {
        let behind = element;
        while (getComputedStyle(behind).backgroundColor == "rgba(0, 0, 0, 0)") behind = behind.parentElement;
        const ratio = light(getComputedStyle(element).color) / light(getComputedStyle(behind).backgroundColor);
        return Math.max(ratio, 1 / ratio);
    }));
}"""
SMALLEST_TEXT = """() => Math.min(...[...document.querySelectorAll(".picture text")].map(
    text => text.getAttribute("font-size") * text.getScreenCTM().a))"""
MANY_TERMS = """
    nets = nn.ModuleList(nn.Linear(4, 4) for _ in range(12))
    optimizer = torch.optim.SGD(nets.parameters(), lr=0.01)
    for x in torch.randn(3, 8, 4):
        optimizer.zero_grad()
        penalty = nets[0](x).abs().mean().item()
        (penalty + {}).backward()
        optimizer.step()
""".format(" + ".join(f"nets[{number}](x).square().mean()" for number in range(12)))


def test_the_page_can_be_read_on_a_phone_in_light_and_in_dark(project, browser):
    assert command_in_forks(project(MANY_TERMS), "run", "--html", "page.html").rules == ["dead-loss-term"]

    def work(page, address):
        page.goto(address)
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        assert page.evaluate(SMALLEST_TEXT) >= 10
        assert page.locator(".picture").first.evaluate("box => (box.scrollLeft = 50, box.scrollLeft)") == 50

        page.locator(".scroll").evaluate("box => box.scrollLeft = box.scrollWidth")
        assert 0 <= page.locator("th[scope=row]").first.bounding_box()["x"] < 30
        page.locator("button").last.evaluate("button => button.scrollIntoView({block: 'start'})")
        page.locator("button").last.click()
        line = page.locator("mark:visible").bounding_box()
        assert 0 <= line["y"] < 300

        papers = []
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            assert page.evaluate(CONTRAST, "pre span, .closing span, td, .dead, .swatch, .headline") >= 4.5
            papers.append(page.locator(".picture polygon").first.evaluate("shape => getComputedStyle(shape).fill"))
        assert papers == ["rgb(255, 255, 255)", "rgb(20, 24, 29)"]

    browser(work, viewport={"width": 400, "height": 300}, has_touch=True)


BLOCKS = """
    class Block(nn.Module):
        def __init__(self, is_bad):
            super().__init__()
            self.layer, self.is_bad = nn.Linear(4, 4), is_bad
        def forward(self, x):
            return x + ({}).sqrt()
    model = nn.Sequential(*(Block(number == {}) for number in range(3)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(3):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
"""


@pytest.mark.parametrize("bad", [0, 1])
@pytest.mark.parametrize(
    "value",
    ["self.layer(x).abs() - 9 * (self.is_bad and step == 1)", "self.layer(x).abs() * (not self.is_bad or step != 1)"],
    ids=["forward", "backward"],
)
def test_a_nan_is_marked_in_the_block_that_made_it(check, value, bad):
    result = check(BLOCKS.format(value, bad), draws=True).result
    ((_, graph),) = result.graphs

    node = graph.nodes[graph.non_finite]
    assert node.label == "SqrtBackward0"
    assert re.search(rf"op{graph.non_finite} \[label=<[^]]*>1<", picture.dot(result, "ops"))
    while not any(graph.nodes[child].leaf for child in node.children):
        node = graph.nodes[node.children[0]]
    assert graph.nodes[node.children[0]].leaf.name == f"model.{bad}.layer.bias"
    assert (">!<" in picture.dot(result, "modules")) == (result.findings[0].rule == "non-finite-gradient")


def test_the_order_of_calls_shows_a_clip_the_scaler_and_a_late_zero_grad(check):
    seen = check("""
        net, scaler = nn.Linear(4, 1), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
        for x in torch.randn(4, 8, 4):
            loss = net(x).square().mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            scaler.step(optimizer)
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            scaler.update()
            optimizer.zero_grad()
    """)

    rows = CallOrder(seen.result, []).rows

    assert [(row.span.line - rows[0].span.line, next(iter(row.effects), "")) for row in rows] == list(
        enumerate(["forward", "add grad", "unscale grad", "step", "clip grad", "", "clear grad"])
    )


def test_the_map_has_a_key_and_marks_what_is_wrong(check):
    dead, spoilt = (check(source).result for source in (MANY_TERMS, BLOCKS.format("self.layer(x) * 0", 0)))

    assert re.search(r'penalty</button> <span class="dead">', page.render(dead, "train.py"))
    assert "norm of the gradient" in page.render(dead, "train.py")
    assert '<td class="spoilt" data-terms="0">NaN' in page.render(spoilt, "train.py")
    assert ">!<" not in picture.dot(dead, "modules")
    assert "<title>" not in picture.render(dead, "modules")


def test_a_crash_inside_a_library_of_debians_python_is_shown_at_the_users_line(project):
    project("def fail(): raise ValueError('no data')", "dist-packages/reader.py", prelude="")
    path = project("import sys; sys.path.insert(0, 'dist-packages'); import reader\nreader.fail()\n", prelude="")
    command_in_forks(path, "run", "--html", "page.html")

    assert "<mark>   2 | reader.fail()</mark>" in Path("page.html").read_text()


def test_the_page_of_a_crash_has_the_error_and_its_line(project):
    path = project("""
        net = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
        net(torch.ones(3))
    """)
    command_in_forks(path, "run", "--html", "page.html")

    text = Path("page.html").read_text()

    assert re.search("RuntimeError: (addmm: )?mat1 and mat2", text) and "<mark>   5 | net(torch.ones(3))</mark>" in text
    assert "no optimizer" not in text


@pytest.mark.parametrize(("extra", "status"), [("pass", "0"), ("if x.sum() > 99: net(x).sum().backward()", "partial")])
def test_only_a_whole_check_has_a_green_headline_and_each_plots_its_vital_signs(project, extra, status):
    path = project(f"""
        net = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
        for x in torch.randn(9, 8, 4):
            optimizer.zero_grad()
            {extra}
            net(x).square().mean().backward()
            optimizer.step()
    """)
    command_in_forks(path, "run", "--html", "page.html")

    text = Path("page.html").read_text()

    assert f'class="headline status-{status}"' in text
    assert [len(points.split()) for points in re.findall(r'<polyline points="([^"]*)"', text)] == [10, 10, 10]


def test_a_baseline_from_pyproject_is_written_and_then_held(project, graphcheck_run):
    project(HEADS, "src/train.py", prelude="")
    project('[tool.graphcheck]\nbaseline = "flow.toml"', "pyproject.toml", prelude="")

    missing = graphcheck_run("src/train.py")
    assert (missing.status, missing.out) == (2, "") and "there is no baseline flow.toml" in missing.err
    written = graphcheck_run("--update-baseline", "-v", "src/train.py")
    assert written.status == 0 and "gradient map" in written.err
    assert written.json["trained_by"]["model.neck.weight"] == ["aux_loss", "main_loss"]

    project(HEADS.replace("depth(features)", "depth(features.detach())"), "src/train.py", prelude="")
    changed = graphcheck_run("--baseline", "flow.toml", "src/train.py")
    assert (changed.status, changed.rules) == (1, ["flow-changed"])


def test_the_marker_takes_a_baseline(pytester):
    test = (
        "import pytest, runpy\n@pytest.mark.graphcheck(baseline='flow.toml')\ndef test_it(): runpy.run_path('train.py')"
    )
    pytester.makepyfile(test_training=test, train=HEADS)
    pytester.runpytest_subprocess("--graphcheck-update").assert_outcomes(passed=1)

    pytester.makepyfile(train=HEADS.replace("depth(features)", "depth(features.detach())"))
    result = pytester.runpytest_subprocess()

    result.assert_outcomes(failed=1)
    assert "aux_loss no longer trains model.neck" in result.stdout.str()
