"""What a user does with a Session that has had trouble."""

import signal
import subprocess
import sys

import pytest
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from pilot import CANCELED, DONE, EXECUTING, FAILED, Overview, PilotManager, Session, UnitManager
from tests.support import eventually, manager_with

from .conftest import Dashboard
from .looking import click, painted, see, texts, wait_for
from .stored import START, store_session, stored_unit

TRIES = "#unit-past table:first-of-type .badge"


def failed_unit(number, reason):
    unit = stored_unit(number, FAILED, (number, number + 1), name=f"run-{number}")
    unit.reason = f"it exited with code 1: {reason}"
    return unit


def double_click(browser, selector):
    ready = "const button = document.querySelector(arguments[0]); return button?.ariaDisabled == 'false'"
    eventually(lambda: browser.execute_script(f"{ready} && !document.body.matches('.busy')", selector))
    ActionChains(browser).double_click(browser.find_element(By.CSS_SELECTOR, selector)).perform()


def test_all_failures_are_grouped_and_the_address_holds_the_view(browser, dashboard, tmp_path):
    reasons = [f"\x1b[31mresidual\x1b[0m {n}.5e-3 is too large" for n in range(20)] + ["out of licences"] * 3
    reasons += [f"cat: in/{n}.dat: No such file or directory" for n in range(600)]
    store_session("night", [failed_unit(n, each) for n, each in enumerate(reasons, 1)], tmp_path, seconds=700)
    browser.get(dashboard.url)
    wait_for(browser, "#failures strong", ["600", "20", "3"])
    click(browser, "#failures button", "residual 0.5e-3 is too large")
    wait_for(browser, "#units a", [f"run-{n}" for n in range(1, 21)])
    click(browser, "#any-cause")
    browser.find_element(By.ID, "search").send_keys("no such file")
    see(browser, "#range", "25 of 600")
    Select(browser.find_element(By.ID, "state")).select_by_visible_text("Failed")
    Select(browser.find_element(By.ID, "order")).select_by_visible_text("Newest first")
    click(browser, "#next")
    second_page = [f"run-{n}" for n in range(598, 573, -1)]
    wait_for(browser, "#units a", second_page)
    click(browser, "#units a", "run-590")

    def assert_same_view():
        see(browser, "#unit-title", "run-590")
        wait_for(browser, "#units a", second_page)
        values = [browser.find_element(By.ID, each).get_property("value") for each in ("search", "state", "order")]
        assert values == ["no such file", "Failed", "newest"]
        assert not texts(browser, "#problem")

    address = browser.current_url
    browser.get("about:blank")
    browser.get(address)
    assert_same_view()

    dashboard.process.send_signal(signal.SIGSTOP)
    try:
        eventually(lambda: texts(browser, ".stale #unit #problem"), 20)
    finally:
        dashboard.process.send_signal(signal.SIGCONT)
    wait_for(browser, "#problem", [])
    assert dashboard.stop() == (0, "")
    see(browser, "#problem", "does not answer")
    again = Dashboard(port=dashboard.port)
    try:
        see(browser, "#problem", "token is not valid")
        browser.refresh()
        see(browser, "#problem", "token is not valid")
        browser.find_element(By.ID, "new-address").send_keys(f"The dashboard is at {again.url}\n")
        eventually(lambda: again.token in browser.current_url)
        assert_same_view()

        click(browser, "#close")
        phone = {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
        too_wide = "return ['html', '#units', '#pilots', '#failures'].filter(each => {"
        too_wide += "const box = document.querySelector(each); return box.scrollWidth > box.clientWidth })"
        eventually(lambda: browser.execute_script(too_wide) == [])
        assert browser.find_element(By.CSS_SELECTOR, "#units td:last-child").size["width"] > 300
    finally:
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
        assert again.stop() == (0, "")


def test_a_cause_is_retried_whole_with_its_dependents_on_a_new_pilot(browser, dashboard, tmp_path):
    session = Session()
    manager = manager_with(session)
    parents = manager.submit_units([{"command": f"cat {tmp_path}/{n}.dat"} for n in range(3)])
    other = manager.submit_units({"command": "echo no licence >&2; exit 3"})
    child = manager.submit_units({"command": "true", "depends_on": parents})
    grandchild, unrelated = manager.submit_units([{"command": "true", "depends_on": [each]} for each in (child, other)])
    manager.wait_units()
    session.close()
    for number in range(3):
        (tmp_path / f"{number}.dat").touch()

    browser.get(dashboard.url)
    see(browser, "#retry-note", "a retry starts one: localhost, 2 cores")
    wait_for(browser, "#failures strong", ["3", "1"])
    double_click(browser, "#failures button[name]")
    see(browser, "#outcome", "Queued 5 units. Started pilot.")
    wait_for(browser, "#counts strong", ["0", "0", "5", "1", "1"])
    with Overview() as overview:
        rows = {row["uid"]: (row["state"], row["attempts"]) for row in overview.units(session.uid)}
        assert [rows[each.uid] for each in (grandchild, other, unrelated)] == [(DONE, 1), (FAILED, 1), (CANCELED, 0)]
        assert len(overview.session(session.uid)["pilots"]) == 2


def test_a_pilot_that_fails_at_its_start_shows_why_and_another_can_be_started(browser, dashboard, tmp_path):
    session = Session()
    manager = UnitManager(session)
    lines = ["echo '<b>loading</b> modules'", f"test -e {tmp_path}/mended"]
    pilot = PilotManager(session).submit_pilots({"cores": 1, "pre_bootstrap": lines})
    manager.add_pilots(pilot)
    unit = manager.submit_units({"command": "true"})
    assert pilot.wait() == FAILED
    browser.get(dashboard.url)
    see(browser, "#stuck", "pre_bootstrap failed: test -e")
    click(browser, "#stuck a", "See its log")
    see(browser, "#unit .log", "<b>loading</b> modules")
    assert pilot.resource_detail["job"] in texts(browser, "#unit dd")
    click(browser, "#close")
    (tmp_path / "mended").touch()
    click(browser, "#stuck button", "Start a pilot")
    see(browser, "#pilots", "Active")
    eventually(lambda: unit.state == DONE)
    manager.pause()
    unit = manager.submit_units({"command": "true"})
    see(browser, "#stuck", "is paused")
    manager.resume()
    eventually(lambda: unit.state == DONE)


def test_a_running_session_keeps_focus_and_selection_and_each_click_and_try_counts_once(browser, dashboard, manager):
    output = r"\033[1;31mred\033[0m\n10%% long\r\033[K99%%\nbar a\nbar b\n\033[2Abar A\n\n\033]0;title\007"
    unit = manager.submit_units(
        {"name": "ticker", "command": f"printf '{output}'; while echo tick; do sleep 0.2; done"}
    )
    assert unit.wait(EXECUTING) == EXECUTING
    browser.get(dashboard.url)
    see(browser, "#units a", "ticker")

    def survives_refreshes(focused, selected, changing):
        hold = "window.held = document.querySelector(arguments[0]); held.focus();"
        browser.execute_script(
            hold + "getSelection().selectAllChildren(document.querySelector(arguments[1]))", focused, selected
        )
        text = browser.execute_script("return String(getSelection())")
        for _ in range(2):
            before = texts(browser, changing)
            eventually(lambda before=before: texts(browser, changing) != before)
        assert text
        assert browser.execute_script("return [document.activeElement === held, String(getSelection())]") == [
            True,
            text,
        ]

    survives_refreshes("#units a", "#units .code", "#units")
    click(browser, "#units a", "ticker")
    see(browser, ".stdout", "red\n99%\nbar A\nbar b\ntick\n")
    colours = "return [...document.querySelectorAll('.stdout span')].map(each => getComputedStyle(each).color)"
    assert texts(browser, ".stdout .bold") == ["red"]
    assert len(set(browser.execute_script(colours))) == 2

    double_click(browser, "#cancel")
    wait_for(browser, TRIES, ["Canceled"])
    double_click(browser, "#retry")
    wait_for(browser, TRIES, ["Canceled", "Executing"])
    assert browser.get_log("browser") == []

    # A unit that is cancelled while it waits for its next try leaves the failed one as it was.
    failed = manager.submit_units({"name": "once", "command": "false"})
    assert failed.wait() == FAILED
    manager.pause()
    manager.retry_units(failed)
    manager.cancel_units(failed)
    click(browser, "#close")
    click(browser, "#units a", "once")
    see(browser, "#unit-facts .badge", "Canceled")
    assert texts(browser, TRIES) == ["Failed"]
    assert (unit.state, len(unit.attempts)) == (EXECUTING, 2)


def test_rates_are_true_and_a_zoom_finds_early_units(browser, dashboard, tmp_path):
    def pairs(count):  # Two units end together every second.
        return [stored_unit(n + 1, DONE if n else FAILED, (n // 2, n // 2 + 0.99)) for n in range(count)]

    store_session("long", pairs(1200), tmp_path, seconds=600)
    store_session("short", pairs(30), tmp_path, seconds=15)
    browser.get(f"{dashboard.url}#session=short")
    eventually(lambda: painted(browser, "throughput", "done"))
    answer = "import('./static/api.js').then(({ ask }) => ask('activity', { session: 'short' })).then(arguments[0])"
    rates = browser.execute_async_script(answer)["done"]
    assert max(rates) == pytest.approx(2, rel=0.1)
    assert min(rates[20:]) == pytest.approx(2, rel=0.1)

    browser.get(f"{dashboard.url}#session=long")
    see(browser, "#timeline-note", "the latest 1,000 units")
    assert not painted(browser, "timeline", "failed")
    browser.get(f"{dashboard.url}#session=long&since={START}&until={START + 10}")
    eventually(lambda: painted(browser, "timeline", "failed"))


def test_a_sweep_shows_its_values_what_they_used_and_the_time_left(browser, dashboard, tmp_path):
    script = f"{sys.executable} -c 'import time; held = b\"x\" * ({{}} << 20); time.sleep(1.5)'"
    sweep = [
        "--detach",
        "--name",
        "sweep",
        "-j",
        "1",
        "--memory",
        "300M",
        "--range",
        "100-199",
        "--",
        "bash",
        "-c",
        script,
    ]
    subprocess.run([sys.executable, "-m", "pilot", "run", *sweep], cwd=tmp_path, check=True, capture_output=True)
    browser.get(dashboard.url)
    see(browser, "#units .code", "101")
    assert "PILOT_VALUE" not in texts(browser, "#units")[0]
    see(browser, "#heading strong", "min left")
    _, cores, used, booked, peak, _ = eventually(lambda: texts(browser, "#usage td"))
    assert (cores, booked) == ("1", "300 MiB")
    assert 0 < float(used.split(",")[0]) < 0.7
    assert 100 <= float(peak.split(" MiB")[0]) < 150
    click(browser, "#units a", "100")
    see(browser, "#unit dd", "300 MiB booked; 1")


@pytest.mark.filterwarnings("ignore:.*has no password")
def test_the_output_of_a_unit_that_runs_over_ssh_is_read_there(browser, mongo_url, serve_ssh, monkeypatch):
    serve_ssh()
    monkeypatch.setenv("PILOT_DB_URL", mongo_url)
    session = Session()
    manager = manager_with(session, {"resource": "ssh://testhost", "cores": 1})
    unit = manager.submit_units({"command": "seq 100000; sleep 600"})
    assert unit.wait(EXECUTING) == EXECUTING
    dashboard = Dashboard()
    try:
        browser.get(f"{dashboard.url}#session={session.uid}&unit={unit.uid}")
        see(browser, ".stdout", "99999\n100000\n")
        see(browser, ".stdout", f"[... {588895 - 65536} earlier bytes cut ...]")
    finally:
        session.close()
        assert dashboard.stop() == (0, "")
