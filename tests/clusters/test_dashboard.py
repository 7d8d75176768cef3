"""The dashboard and its browser on a login node, with a pilot in Slurm."""

import shutil

from tests.servers import require


def test_the_page_shows_why_a_job_waits_and_what_its_units_print(on_login):
    require(None if shutil.which("chromedriver") else "Put chromedriver on PATH (Debian: chromium-driver).")
    on_login("""
        from tests.dashboard.conftest import Dashboard, start_browser
        from tests.dashboard.looking import click, see

        session = Session("managed")
        manager = manager_with(session, {"resource": "slurm", "nodes": 1, "runtime": 10, "batch_options": ["--hold"]})
        manager.submit_units({"name": "remote", "command": "echo on $(hostname); sleep 600"})
        job = eventually(lambda: manager.get_pilots()[0].resource_detail["job"])
        dashboard = Dashboard(PILOT_DB_URL="managed")
        try:
            with start_browser(os.path.abspath("browser")) as browser:
                browser.get(dashboard.url)
                for selector, text in (("#pilots", f"job {job}"), ("#pilots", "JobHeld"), ("#units", "JobHeld")):
                    see(browser, selector, text)
                subprocess.run(["scontrol", "release", job], check=True)
                click(browser, "#units a", "remote")
                see(browser, ".stdout", "on n")
                click(browser, "#unit-facts a")
                see(browser, "#unit dd", job)
        finally:
            dashboard.stop()
            session.close()
    """)
