from xml.etree import ElementTree

from pilot import Session
from tests.support import manager_with

MARKUP = "<script>alert('&')</script>"


def texts(thing):
    tree = ElementTree.fromstring(thing._repr_html_())
    assert tree.find(".//script") is None
    return list(tree.itertext())


def test_tables_show_users_text_as_text():
    with Session(name=MARKUP) as session:
        manager = manager_with(session, {"cores": 1, "name": MARKUP})
        unit = manager.submit_units({"name": MARKUP, "command": f'echo "{MARKUP}" >&2; exit 3'})
        unit.wait()
        (pilots,) = session.get_pilot_managers()
        for thing in (session, manager, pilots, *pilots.get_pilots()):
            assert {MARKUP, "Active", "localhost"} <= set(texts(thing))
        assert texts(session)[:5] == [f"Session {MARKUP}", "Units", "Failed", "1", "1"]
        assert texts(manager)[1:5] == ["Units", "Failed", "1", "1"]
    assert {MARKUP, "Failed", "3", unit.reason} <= set(texts(unit))
    assert texts(session)[0].endswith("(closed)")
