"""Lists, tables and placeholders, in this process."""

import subprocess

import pytest

from pilot import BadParameter
from pilot.cli.sweep import Sweep

CLEAN = 'sample id,rate,note\n007,1e3,plain\nÅsa,0.10,"a, b"\n'
ROWS = [["007", "1e3", "plain"], ["Åsa", "0.10", "a, b"]]
JSON = '{"sample id": "007", "rate": 1e3, "note": "plain"}\n{"Sample ID": "\\u00c5sa", "rate": 0.10, "note": "a, b"}\n'


@pytest.fixture
def sweep(tmp_path):
    """The arguments of each unit."""

    def arguments(kind, data, *words, **options):
        (path := tmp_path / "input").write_bytes(data if isinstance(data, bytes) else data.encode())
        return [each["arguments"] for each in Sweep(**{kind: str(path)}, **options).descriptions(["echo", *words])]

    return arguments


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\r\n"),
        "sep=;\nsample id;rate;note\n007;1e3;plain\nÅsa;0.10;a, b\n",
        "sample id\trate\tnote\n007\t1e3\tplain\nÅsa\t0.10\ta, b\n",
        'Runs of 12" disks, May, June, July, August\nRate,,\n\n' + CLEAN,
        "\n" + CLEAN.replace("\n", "\n,,\n \n"),
        CLEAN.replace("sample id,rate,note", " Sample_ID , RATE,\u00a0Note "),
        CLEAN.replace("007,1e3,", "007 , 1e3 ,"),
        CLEAN.replace("\n", ",,\n"),
        "# " + CLEAN,
        CLEAN.replace("Åsa", "\ufeffsample id,rate,note\nÅsa"),
        JSON,
        JSON.replace("\n", "\r\n\r\n").encode("utf-16"),
        "[" + JSON.replace("\n", ",\n", 1) + "]",
    ],
    ids=lambda data: ascii(data)[:40],
)
def test_a_table_as_people_save_it_gives_the_clean_result(sweep, data):
    assert sweep("table", data, "{sample id}", "{rate}", "{note}") == ROWS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a,b\n1,2\n\n3,4,5\n", "line 4: it has 3 values, and the header on line 1 has 2"),
        ("a,b\n1,2\nTotal\n", "line 3: it has 1 value,"),
        ('a,b\n1,2\n"3,4\n5,6\n', "line 3: a quoted value does not end"),
        ("title\na,b,a\n1,2,3\n", "line 2: 2 columns are called 'a'"),
        ("a,b\n1,2\né,3\n".encode("cp1252"), "line 3: this is not UTF-8.*--encoding cp1252"),
        ("a,b\n1,\0\n", "line 2: there is a NUL"),
        (b"PK\x03\x04...", "Save the sheet as CSV"),
        ("x,y\n1,2\n", r"no column \{a\}. It has \{x\}, \{y\}"),
        ('{"a": 1}\n{"a": \n', "line 2: .*one JSON object"),
        ('{"a": 1}\n\n{"b": 2}\n', "line 3: it has no 'a'"),
        (" \n", "is empty"),
    ],
)
def test_a_doubtful_table_is_refused_with_the_cause_and_line(sweep, data, message):
    with pytest.raises(BadParameter, match=message):
        sweep("table", data, "{a}")


def test_values_stay_as_typed(sweep):
    assert sweep("table", 'n,N\n" 1 ","x\r\ny"\nNA,\n', "{n}", "{N}") == [[" 1 ", "x\ny"], ["NA", ""]]
    assert sweep("table", "a;b\n0,5;{a}\n", "{a}{b}") == [["0,5{a}"]]
    assert sweep("table", '{"a": [1.0, true], "b": null}', "{a}", "{b}") == [["[1.0, true]", ""]]
    assert sweep("table", "a\né\n".encode("cp1252"), "{a}", encoding="cp1252") == [["é"]]


def test_lists(sweep):
    assert sweep("lines", " a b \r\n\r\n#7\r\n007".encode("utf-16"), "-n") == [["-n", v] for v in ("a b", "#7", "007")]
    assert sweep("lines", b" a\nb\0\xff\0", "{}", null=True) == [[" a\nb"], ["\udcff"]]
    assert sweep("lines", "d/e.f.gz", "{#}", "{.}", "{/}", "{//}", "{/.}") == [["1", "d/e.f", "e.f.gz", "d", "e.f"]]


@pytest.mark.parametrize(
    ("text", "values"), [("1-3", "1 2 3"), ("08-10", "08 09 10"), ("0-10:5", "0 5 10"), ("-1-1, 7", "-1 0 1 7")]
)
def test_ranges(text, values):
    assert [each["name"] for each in Sweep(range=text).descriptions(["true"])] == values.split()


@pytest.mark.parametrize("text", ["", "a-z", "5-1", "1-5:0", "1-99999999999", "1.5-3"])
def test_bad_ranges(text):
    with pytest.raises(BadParameter, match="--range"):
        Sweep(range=text).descriptions(["true"])


def test_other_braces_are_left_alone(sweep):
    others = ["{print $1}", "{print}", "{print x}", "END{s+=$2}", "${HOME}", "a{3}", "{a,b}", '{"k": 1}', "{{.Id}}"]
    assert sweep("table", "rate\n1\n", *others, "{{rate}}", '{"r": {rate}}') == [[*others, "{rate}", '{"r": 1}']]


@pytest.mark.parametrize("word", ["{rte}", "{sample idd}", "{}", "no placeholder"])
def test_a_placeholder_that_fits_no_column_is_refused(sweep, word):
    with pytest.raises(BadParameter, match=r"\{rate\}, \{sample id\}"):
        sweep("table", "rate,sample id\n1,2\n", word)


@pytest.mark.parametrize("shell", [["sh", "-c"], ["env", "bash", "-o", "pipefail", "-ec"]])
@pytest.mark.parametrize(
    "script",
    [
        "printf %s {}",
        'printf %s "{}"',
        "printf %s '{}'",
        ": \"it's\" \\' '\\'; printf %s {}",
        "# it's a comment\nprintf %s {}",
        "printf %s \"$(printf %s '{}')\"",
        'printf %s "$(printf %s {})"',
        'printf %s "`printf %s {}`"',
        "tr -d '\\n' <<END\n{}\nEND",
        "f() { printf %s {}; }; f x",
    ],
)
def test_a_shell_never_reads_a_value(tmp_path, shell, script):
    value = "a  b; touch x '\"$(touch y)` * \\"
    (tmp_path / "list").write_text(value)
    (unit,) = Sweep(lines=str(tmp_path / "list")).descriptions([*shell, script])
    words, variables = [unit["executable"], *unit["arguments"]], unit["environment"] | {"PATH": "/usr/bin:/bin"}
    assert subprocess.check_output(words, env=variables, cwd=tmp_path, text=True) == value
    assert [path.name for path in tmp_path.iterdir()] == ["list"]


def test_where_a_shell_would_evaluate_a_value_it_is_refused(sweep):
    with pytest.raises(BadParameter, match="not a whole number"):
        sweep("lines", "1\na[$(touch x)]\n", "bash", "-c", "echo $(( {} + 1 ))")
    with pytest.raises(BadParameter, match="tcsh would read"):
        sweep("lines", "1\n", "tcsh", "-c", "echo {}")


@pytest.mark.parametrize(
    "script", ["[[ {} -gt 3 ]]", "let n={}", "echo $[{}]", "echo ${a[{}]}", "echo ${HOME:{}}", "x={}; echo $((x))"]
)
def test_a_value_that_bash_would_run_as_a_subscript_is_refused(sweep, script):
    assert sweep("lines", "5\n", "bash", "-c", script)
    with pytest.raises(BadParameter, match="as code"):
        sweep("lines", "5\na[$(touch x)]\n", "bash", "-c", script)
