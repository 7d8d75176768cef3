"""`--cwd`, `--set` and `--pilot-set`."""

import pytest

from pilot import BadParameter, ComputeUnitDescription, Session
from pilot.cli.options import PilotOptions, UnitOptions
from pilot.cli.output.wording import for_command_line
from pilot.cli.sweep import Sweep


@pytest.mark.parametrize(
    ("texts", "fields"),
    [
        (["grace=1m", "priority=-5", "stdout=[1]"], {"grace": 60, "priority": -5, "stdout": "[1]"}),
        (
            ["cache=True", "restartable=no", "keep-result=0"],
            {"cache": True, "restartable": False, "keep_result": False},
        ),
        (["cache=v2"], {"cache": "v2"}),
        (["pre_exec=[ -f a ]", "pre_exec=A=b,c"], {"pre_exec": ["[ -f a ]", "A=b,c"]}),
        (['tags=["a", "b"]', "tags=c"], {"tags": ["a", "b", "c"]}),
        (['metadata={"n": 1}', "metadata=a=b=c"], {"metadata": {"n": 1, "a": "b=c"}}),
    ],
)
def test_a_value_is_read_as_its_field_needs(texts, fields):
    assert UnitOptions(unit_fields=texts).fields() == fields


def test_a_pilots_fields():
    place = PilotOptions(nodes=2, pilot_fields=['gpus=["0", "3"]', "idle_timeout=2m", "pre_bootstrap=ml a"])
    assert place.fields() == {"nodes": 2, "gpus": ["0", "3"], "idle_timeout": 120, "pre_bootstrap": ["ml a"]}
    assert PilotOptions(pilot_fields=["cleanup=yes"]).are_given


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (UnitOptions(unit_fields=["grace"]), "--set takes FIELD=VALUE, not 'grace'"),
        (UnitOptions(unit_fields=["grase=1"]), "no field 'grase'. Did you mean 'grace'"),
        (UnitOptions(unit_fields=["grace=soon"]), "--set grace cannot be 'soon'"),
        (UnitOptions(unit_fields=["cleanup=maybe"]), "--set cleanup cannot be 'maybe'"),
        (UnitOptions(unit_fields=["command=ls"]), "cannot set command"),
        (UnitOptions(cores=2, unit_fields=["cores=3"]), "given twice"),
        (UnitOptions(unit_fields=["environment=A"]), "takes NAME=VALUE"),
        (PilotOptions(pilot_fields=["gpu_memory=lots"]), "--pilot-set gpu_memory cannot be 'lots'"),
    ],
)
def test_a_bad_field_is_refused_in_the_words_of_the_command_line(options, message):
    with pytest.raises(BadParameter) as refusal:
        options.fields()
    assert message in for_command_line(refusal.value)


def test_filled_fields_make_valid_descriptions():
    given = UnitOptions(unit_fields=["priority={#}", "kernel=md", "metadata=tag=t{}", "environment=A={}"]).given()
    second = ComputeUnitDescription(Sweep(range="7-8").descriptions(["-n", "{}"], given)[1])
    assert (second.priority, second.arguments, second.executable) == (2, ["-n", "8"], None)
    assert (second.metadata, second.environment) == ({"value": "8", "tag": "t8"}, {"A": "8"})


def test_fields_reach_the_units_and_the_pilot_and_count_for_resume(cli, tmp_path):
    (work := tmp_path / "work").mkdir()
    names = ["a", "b; touch injected"]
    for name in names:
        (work / name).write_text(name)
    run = ["run", "--name", "f", "--lines", "-", "--cwd", "work", "--pilot-set", "tags=big", "--set", "tags=big"]
    run += ["--set", "stdin={}", "--set", "stdout=out/{}", "--set", "pre_exec=echo {} >>seen"]
    cli(*run, "--set", "memory_limit=1G", "--", "cat", stdin=b"a\nc\n", status=1)
    (work / "c").write_text("c")
    cli(*run, "--resume", "--set", "priority={#}", "--", "cat", stdin="\n".join(["c", *names[::-1]]).encode())
    assert {each.name: each.read_text() for each in (work / "out").iterdir()} == {each: each for each in [*names, "c"]}
    assert sorted((work / "seen").read_text().splitlines()) == [*names, "c"]
    session = Session(name="f", resume=True)
    retried = session.get_unit_managers()[0].get_units()[1].description
    session.close()
    assert (retried.stdin, retried.priority, retried.memory_limit) == ("c", 1, None)
    assert "--cwd" in cli("run", "--cwd", "absent", "--", "true", status=2).stderr
