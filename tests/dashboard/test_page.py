import os

from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from pilot import CANCELED, DONE, EXECUTING, FAILED, Overview, Session
from tests.support import eventually, manager_with

from .looking import click, painted, see, texts, wait_for
from .stored import store_session, stored_unit

MARKUP = "<script>window.ran=1</script><img src=x onerror=window.ran=1>&#/?"


def test_a_live_session_with_cancel_and_retry(browser, dashboard, tmp_path):
    browser.get(dashboard.url)
    see(browser, "#welcome", "No Sessions yet")
    session = Session(name=MARKUP)
    manager = manager_with(session, {"cores": 2, "name": MARKUP, "runtime": 100})
    mended = tmp_path / "mended"
    failing, sleeping = manager.submit_units(
        [
            {
                "name": MARKUP,
                "command": f"echo '{MARKUP}' | tee /dev/stderr; test -e {mended}",
                "metadata": {"a": MARKUP},
            },
            {"name": "sleeper", "command": "echo dozing; sleep 600"},
        ]
    )
    assert (failing.wait(), sleeping.wait(EXECUTING)) == (FAILED, EXECUTING)
    for selector in ("#sessions", "#heading", "#pilots", "#failures", "#units"):
        see(browser, selector, MARKUP)
    see(browser, "#pilots", "1 h 3")
    eventually(lambda: texts(browser, "#counts strong") == ["0", "1", "0", "1", "0"])

    click(browser, "#units a", MARKUP)
    for selector in ("#unit-title", "#unit-facts .notice", "#unit-facts code", ".stdout", ".stderr"):
        see(browser, selector, MARKUP)
    assert texts(browser, '#unit button:not([aria-disabled="true"])') == ["Retry unit", "Close"]
    mended.touch()
    click(browser, "#retry")
    see(browser, "#unit-facts .badge", "Done")
    assert texts(browser, "#unit-past table:first-of-type .badge") == ["Failed", "Done"]
    click(browser, "#close")

    click(browser, "#units a", "sleeper")
    see(browser, ".stdout", "dozing")
    click(browser, "#cancel")
    see(browser, "#unit-facts .badge", "Canceled")
    eventually(lambda: (failing.state, sleeping.state) == (DONE, CANCELED))

    session.close()
    see(browser, "#heading", "closed")
    see(browser, "#unit-note", "a retry starts one: localhost, 2 cores, for 1 h 40 min")
    click(browser, "#retry")
    see(browser, "#refusal", "Started pilot.")
    wait_for(browser, "#unit-past table:first-of-type .badge", ["Canceled", "Executing"])
    click(browser, "#unit-facts a")
    see(browser, "#unit-title", MARKUP)

    assert browser.execute_script("return [window.ran, document.querySelectorAll('body script, main img').length]") == [
        None,
        0,
    ]
    assert browser.get_log("browser") == []
    assert dashboard.stop() == (0, "")
    see(browser, "#problem", "does not answer")


def test_searching_paging_and_charts(browser, dashboard, tmp_path):
    units = [stored_unit(n, DONE if n % 10 else FAILED, (n, n + 1), name=f"run-{n}", gpus=1) for n in range(1, 61)]
    store_session("stored", units, tmp_path, seconds=62)
    browser.get(dashboard.url)
    see(browser, "#range", "25 of 60")
    click(browser, "#next")
    eventually(lambda: texts(browser, "#units a") == [f"run-{n}" for n in range(26, 51)])
    browser.find_element(By.ID, "search").send_keys("RUN-2")
    see(browser, "#range", "11 of 11")
    click(browser, "#counts button", "Failed")
    eventually(lambda: texts(browser, "#units a") == ["run-20"])
    Select(browser.find_element(By.ID, "state")).select_by_visible_text("Canceled")
    see(browser, "#units", "No unit matches")
    eventually(lambda: texts(browser, "#failures td") == ["6", "it exited with code 1", "Retry 6"])

    for scheme in ("dark", "light"):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        drawn = {"throughput": "done", "cores": "running", "gpus": "running", "timeline": "failed"}
        eventually(
            lambda drawn=drawn: all(painted(browser, *each) for each in drawn.items()), what=f"charts in {scheme}"
        )

    timeline = browser.find_element(By.CSS_SELECTOR, "#timeline .u-over")
    browser.execute_script("scrollTo(0, 0)")
    second = timeline.size["width"] / 60  # the middle is where run-31 starts

    def pointer(seconds):
        return ActionChains(browser, duration=0).move_to_element_with_offset(timeline, round(seconds * second), 0)

    pointer(1.5).click().perform()
    see(browser, "#unit-title", "run-32")
    click(browser, "#close")
    pointer(1.5).click_and_hold().move_by_offset(round(5 * second), 0).release().perform()
    eventually(lambda: not painted(browser, "timeline", "failed"))
    assert "unit=" not in browser.current_url
    browser.refresh()
    click(browser, "#unzoom")
    eventually(lambda: painted(browser, "timeline", "failed"))
    assert browser.get_log("browser") == []


class Tripwire:
    """Makes a file when it is unpickled in any process without PILOT_UNIT_ID."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return eval, (f"'PILOT_UNIT_ID' in __import__('os').environ or open({self.path!r}, 'w').close()",)


def test_function_units_are_never_unpickled(browser, dashboard, manager, tmp_path):
    path = str(tmp_path / "unpickled")
    source = Tripwire(path).__reduce__()

    def fail(_):
        raise ValueError("no good", type("Wire", (), {"__reduce__": lambda _: source})())

    unit = manager.submit_units({"function": fail, "args": [Tripwire(path)], "name": "call"})
    assert unit.wait() == FAILED
    browser.get(dashboard.url)
    see(browser, "#units", "Python function")
    click(browser, "#units a", "call")
    see(browser, "#unit-facts .notice", "ValueError")
    click(browser, "#retry")
    eventually(lambda: texts(browser, "#unit-past table:first-of-type .badge") == ["Failed", "Failed"])
    with Overview() as overview:
        assert overview.unit(manager.session.uid, unit.uid)["command"] is None
    assert not os.path.exists(path)
    assert unit.description.args
    assert os.path.exists(path)  # This shows that unpickling would have been noticed.
