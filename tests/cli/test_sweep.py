"""Lists, tables and placeholders, in this process."""

import random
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

    def arguments(kind, data, *words, file="input", **options):
        (path := tmp_path / file).write_bytes(data if isinstance(data, bytes) else data.encode())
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
        CLEAN.encode("cp1252"),
        CLEAN.replace("Åsa", "Sample ID,Rate,Note\nÅsa"),
        'sample id,rate,note\n007,1e3,plain\nnote,sample id,rate\n "a, b" ,Åsa,0.10\n',
        '"sample id"\t"rate"\t"note"\n"1"\t"007"\t1e3\t"plain"\n"2"\t"Åsa"\t0.10\t"a, b"\n',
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
        (b"a,b\n1,2\n" + "Санкт-Петербург".encode("cp1251") + b",3\n", "line 3: this is not Unicode.*--encoding"),
        ("Sweep of b, a, and c\na,b,c\n1,2,3\n", r"line 1 \('Sweep of b.*line 2 \('a, b, c.*--header 2"),
        ("Sweep of b, a, and c\na,2020,2021\n1,2,3\n", "both line 1 .* and line 2 "),
        ("a,b\n" + "1,2\n" * 200 + "c,a\n3,4\n", "both line 1 .* and line 202 "),
        ('"a"\t"b"\n"1"\t"x"\t1\n"2"\t"a"\t2\n', "both line 1 .* and line 3 "),
        ("a\tb\n1\tx\t2\n", "line 2: it has 3 values.*give each column a name"),
        ('a,b\n"x\ny",1\n"Red" team,2\n', "line 4: a quoted value does not end"),
        ("a,b\n1,\0\n", "line 2: there is a NUL"),
        (b"PK\x03\x04...", "Save the sheet as CSV"),
        ("x,y\n1,2\n", r"no column \{a\}. It has \{x\}, \{y\}"),
        ('{"a": 1}\n{"a": \n', "line 2: .*one JSON object"),
        ('{"a": 1}\n\n{"b": 2}\n', "line 3: it has no 'a'"),
        ('{"a": "x\\u0000"}', "line 1: 'a' holds a NUL"),
        ("```csv\na\n1\n```\n", "line 1: this is a Markdown code fence"),
        (" \n", "is empty"),
    ],
    ids=lambda data: ascii(data)[:40],
)
def test_a_doubtful_table_is_refused_with_the_cause_and_line(sweep, data, message):
    with pytest.raises(BadParameter, match=message):
        sweep("table", data, "{a}")


def test_values_stay_as_typed(sweep):
    assert sweep("table", 'n,N\n" 1 ","x\r\ny"\nNA,\n', "{n}", "{N}") == [[" 1 ", "x\ny"], ["NA", ""]]
    assert sweep("table", "a;b\n0,5;{a}\n", "{a}{b}") == [["0,5{a}"]]
    assert sweep("table", '{"a": [1.0, true], "b": null}', "{a}", "{b}") == [["[1.0, true]", ""]]
    assert sweep("table", "a\né\n".encode("cp1252"), "{a}", encoding="cp1252") == [["é"]]


@pytest.mark.parametrize(
    ("file", "data", "values"),
    [
        ("one_column.tsv", "who\nSmith, J\n", ["Smith, J"]),
        ("quote.tsv", 'who\tn\n"Red" team\t2\n"open\t3\n', ['"Red" team', '"open']),
        ("nan.jsonl", '{"who": NaN}\n{"who": [-Infinity]}\n{"who": "a NaN"}\n', ["NaN", "[-Infinity]", "a NaN"]),
        ("named_like_its_column.csv", "n,who\n1,who\n2,bob\n", ["who", "bob"]),
        ("one_column.csv", "who\nWho\n", ["Who"]),
        ("line_ends.csv", 'who,"two\nlines"\n"a\r\nb\rc",1\n', ["a\nb\nc"]),
    ],
)
def test_tables_that_other_programs_write(sweep, file, data, values):
    assert sweep("table", data, "{who}", file=file) == [[value] for value in values]


def test_a_row_that_may_not_be_data_is_pointed_out(sweep, capsys, tmp_path):
    assert len(sweep("table", "name,dose\nx,1\ny,2\nz,none\n", "{name}")) == 3
    assert capsys.readouterr().err == ""
    assert len(sweep("table", "name,dose\n,mg\nx,1\ny,2\nTotal,3\n", "{name}")) == 4
    units, totals = capsys.readouterr().err.splitlines()
    assert "line 2: this looks like a row of units" in units
    assert "line 5: this looks like a row of totals" in totals
    (tmp_path / "pasted").write_text("true\necho\u00a0hi\n")
    assert len(Sweep(commands=str(tmp_path / "pasted")).descriptions([])) == 2
    assert "line 2: it has a no-break space" in capsys.readouterr().err


def test_the_user_can_say_which_line_is_the_header(sweep):
    data = "Sweep of seed, rate, and model\nrate,seed,model\n0.1,7,vgg\n"
    assert sweep("table", data, "{rate}", header=2) == [["0.1"]]
    assert sweep("table", "who,role\nann,who\n", "{who}", header=1) == [["ann"]]
    with pytest.raises(BadParameter, match="line 9: --header"):
        sweep("table", data, "{rate}", header=9)


@pytest.mark.parametrize("kind", ["table", "lines", "commands"])
def test_a_guessed_encoding_is_announced_and_can_be_overruled(tmp_path, capsys, kind):
    def names(data, **options):
        (path := tmp_path / "input").write_bytes(data)
        words = {"table": ["echo", "{city}"], "lines": ["echo"], "commands": []}[kind]
        return [each["name"] for each in Sweep(**{kind: str(path)}, **options).descriptions(words)][-2:]

    text = "city\r\nMünchen\r\nBesançon\r\n"
    assert names(text.encode("cp1252")) == ["München", "Besançon"]
    (note,) = capsys.readouterr().err.splitlines()
    assert "is not Unicode, and was read as cp1252 ('München')" in note
    assert names(text.encode("cp850"), encoding="cp850") == ["München", "Besançon"]
    assert names(text.encode("utf-8-sig"), encoding="cp1252") == names(text.encode("utf-16")) == names(text.encode())
    assert capsys.readouterr().err == ""
    with pytest.raises(BadParameter, match="line 2: this is not utf-8 text"):
        names(text.encode("cp1252"), encoding="utf-8")
    with pytest.raises(BadParameter, match="no encoding 'klingon'"):
        names(text.encode(), encoding="klingon")


def test_unicode_is_never_taken_for_another_encoding(sweep, capsys):
    words = ["5°", "µm", "±1", "€", "“x”", "é", "→", "😀", "東京", "Łódź", "x\u200b", "\x1b[1m", "$HOME", "a|b", "1"]
    dice = random.Random(1)
    for _ in range(300):
        values = dice.choices(words, k=dice.randint(1, 4))
        data = "".join(f"{value}\n" for value in values).encode(dice.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
        assert sweep("lines", data) == [[value] for value in values], data
    assert capsys.readouterr().err == ""


def test_a_line_past_the_limit_is_refused_before_the_rest_is_read(sweep):
    longest = "x" * (4 << 20)
    assert sweep("lines", f"a\n{longest}\nb") == [["a"], [longest], ["b"]]
    assert len(sweep("lines", "x" * 999 + "\0" * 1 + f"{longest}\0", null=True)) == 2
    with pytest.raises(BadParameter, match="line 3: it is longer than 4 MiB"):
        sweep("table", f"a\r\nb\r\n{longest}x\r\n", "{a}")
    for kind, words in {"table": ["echo", "{a}"], "lines": ["echo"], "commands": []}.items():
        with pytest.raises(BadParameter, match="line 1: it is longer than 4 MiB"):
            Sweep(**{kind: "/dev/zero"}).descriptions(words)  # This file has no end.


@pytest.mark.parametrize("word", ["{dose (g)}", "{dose [mmol/l]}", "{dose(mg)}"])
def test_a_column_with_another_unit_is_refused(sweep, word):
    with pytest.raises(BadParameter, match=r"It has \{n\}, \{dose \(mg\)\}"):
        sweep("table", "n,dose (mg)\n1,5\n", "{n}" + word)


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
        "# use 'this' one\nprintf %s {}",
        ': `# it is 12"`; : # or 14"\nprintf %s {}',
        "x=; : ${x%% #*}; printf %s '{}'",
        "printf %s \"`printf %s '{}'`\"",
        'printf %s "$(case a in a) printf %s {};; esac)"',
        ": <<A <<-B\nit's\nA\n\t12\"\n\tB\nprintf %s '{}'",
        "sed \"s/^'//; s/'$//\" <<END | tr -d '\\n'\n'{}'\nEND",
        "tr -d '\\n' <<END\n$(printf %s '{}')\nEND",
        ": $((1<<2))\nprintf %s '{}'",
    ],
)
def test_a_shell_never_reads_a_value(tmp_path, shell, script):
    value = "a  b; touch x '\"$(touch y)` * \\"
    (tmp_path / "list").write_text(value)
    (unit,) = Sweep(lines=str(tmp_path / "list")).descriptions([*shell, script])
    words, variables = [unit["executable"], *unit["arguments"]], unit["environment"] | {"PATH": "/usr/bin:/bin"}
    assert subprocess.check_output(words, env=variables, cwd=tmp_path, text=True) == value
    assert [path.name for path in tmp_path.iterdir()] == ["list"]


def test_a_value_stands_in_and_after_bashs_escaped_quotes(tmp_path):
    (tmp_path / "list").write_text("a  b")
    (unit,) = Sweep(lines=str(tmp_path / "list")).descriptions(["bash", "-c", r"printf %s $'{}\t\'' {}"])
    assert subprocess.check_output(["/bin/bash", *unit["arguments"]], env=unit["environment"]) == b"a  b\t'a  b"


def test_a_backslash_before_a_placeholder_is_refused(sweep):
    with pytest.raises(BadParameter, match="backslash before"):
        sweep("lines", "1\n", "bash", "-c", r'echo "C:\{}"')
    assert sweep("lines", "1\n", "bash", "-c", r"""echo "C:\\{}" 'C:\{}'""")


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
