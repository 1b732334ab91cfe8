"""The page, in headless Chromium."""

import contextlib
import os
import re
import shutil

import attrs
import pytest
from playwright.sync_api import sync_playwright

from pytest_sema.reports.page import render_page
from tests.plugin.reports.stores import MARKUP
from tests.support.servers import ServerMissingError, require_server

_OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

# Each element that has text of its own, with its color and the first color background it.
_COLORS = """() => [...document.querySelectorAll("body *")]
    .filter(element => [...element.childNodes].some(node => node.nodeType == 3 && node.data.trim()))
    .map(element => {
        let background = element;
        while (getComputedStyle(background).backgroundColor == "rgba(0, 0, 0, 0)")
            background = background.parentElement;
        return [getComputedStyle(element).color, getComputedStyle(background).backgroundColor];
    })"""


@contextlib.contextmanager
def chromium():
    if (program := shutil.which("chromium")) is None:
        raise ServerMissingError("chromium was not found: install the system package chromium")
    with sync_playwright() as playwright:
        # Chromium will not start its sandbox as root.
        yield playwright.chromium.launch(
            executable_path=program, args=_OFFLINE, chromium_sandbox=os.geteuid() != 0
        )


# Not for the session: Playwright keeps an event loop running, which other tests would trip over.
@pytest.fixture(scope="module")
def browser():
    yield from require_server(chromium)


@pytest.fixture
def visit(browser):
    with contextlib.ExitStack() as pages:

        def visit(file, **options):
            page = pages.enter_context(browser.new_page(**options))
            page.requests, page.console_messages = [], []
            page.on("request", lambda request: page.requests.append(request.url))
            page.on("console", lambda message: page.console_messages.append(message.text))
            page.goto(file.as_uri())
            return page

        yield visit


def test_hostile_text_stays_text_and_nothing_is_requested(visit, hostile_report, tmp_path):
    file = tmp_path / "out.html"
    file.write_text(render_page(hostile_report), encoding="utf-8")
    # With its policy off, so that the escaping alone is under test.
    page = visit(file, bypass_csp=True)
    assert page.locator("img, script, [onerror]").count() == 0
    assert page.requests == [file.as_uri()]
    selectors = ".problem, .overview a, .statement, pre, .event, dd, .matrix code, li"
    texts = page.locator(f"{selectors}, .gap summary").all_text_contents()
    assert len(texts) > 15
    assert [text for text in texts if MARKUP not in text] == []


def test_a_real_report_shows_its_failures_and_needs_nothing(visit, failed_project):
    page = visit(failed_project.path / "out.html")
    assert (page.requests, page.console_messages) == ([page.url], [])
    assert page.locator("h1").inner_text() == "Failed: 3 violations"
    assert MARKUP in page.locator(".got dd").last.inner_text()
    assert page.locator("pre mark").count() == 3
    row = page.locator(".matrix tr", has_text="tool_results.put.write-once")
    statuses = row.locator(".status").all_text_contents()
    assert (statuses[0], statuses[-1]) == ("✗violated", "✓held")


def test_timeline_has_a_column_per_actor_and_the_paused_line(visit, failed_project):
    timeline = visit(failed_project.path / "out.html").locator(".timeline")
    assert timeline.locator("thead th").all_text_contents() == ["ms", "Actor A", "Actor B"]
    assert timeline.locator(".pause .source").inner_text() in failed_project.read("reported.py")
    overlapping = timeline.locator("td.paused + td.call").all_text_contents()
    assert any("resume_claim(" in call for call in overlapping)


def test_the_diff_marks_only_what_differs(visit, hostile_report, tmp_path):
    failures = hostile_report.verdicts[0].total.failures
    failures[0] = attrs.evolve(failures[0], expected="result['rev']: 12", got="result['rev']: 13")
    (tmp_path / "out.html").write_text(render_page(hostile_report), encoding="utf-8")
    assert visit(tmp_path / "out.html").locator("del, ins").all_text_contents() == ["12", "13"]


def test_it_works_by_keyboard(visit, failed_project):
    page = visit(failed_project.path / "out.html")

    def tab_to(selector):
        for _ in range(30):
            page.keyboard.press("Tab")
            if page.locator(f"{selector}:focus-visible").count():
                outline = page.evaluate("getComputedStyle(document.activeElement).outlineStyle")
                assert outline == "solid"
                return
        pytest.fail(f"Tab never reached {selector}")

    tab_to("#failure-1 summary")
    page.keyboard.press("Enter")
    assert page.locator(".timeline").is_hidden()
    tab_to("#brief")
    assert page.locator(".all-held").first.is_visible()
    page.keyboard.press("Space")
    assert page.locator(".all-held").first.is_hidden()
    tab_to(".broken a")
    page.keyboard.press("Enter")
    page.wait_for_url("**/out.html#failure-1")
    assert "journal.release.atomic" in page.locator(":target h3").inner_text()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_is_legible_in_each_scheme_on_a_narrow_screen(visit, failed_project, scheme):
    def compute_luminance(color):
        parts = [int(part) / 255 for part in re.findall(r"\d+", color)]
        linear = [p / 12.92 if p <= 0.04045 else ((p + 0.055) / 1.055) ** 2.4 for p in parts]
        return 0.05 + 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    page = visit(
        failed_project.path / "out.html",
        color_scheme=scheme,
        viewport={"width": 380, "height": 700},
    )
    for text, background in set(map(tuple, page.evaluate(_COLORS))):
        contrast = compute_luminance(text) / compute_luminance(background)
        assert (contrast if scheme == "dark" else 1 / contrast) >= 4.5, (text, background)
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
