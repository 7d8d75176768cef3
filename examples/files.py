"""A pipeline over files. Run it again after you edit or delete one, and only what depends on that runs.

python files.py
"""

from collections import Counter
from pathlib import Path

from pilot import Input, Output, Session, shell, task

TEXTS = {"hamlet": "to be or not to be", "stein": "a rose is a rose is a rose", "sartre": "to do is to be"}


@task(cache=True)
def count(words, table):
    counts = Counter(words.read_text().split())
    table.write_text("".join(f"{word} {number}\n" for word, number in counts.items()))


@task(cache=True)
def commonest(tables):
    total: Counter[str] = Counter()
    for table in sorted(tables.iterdir()):
        total.update({word: int(number) for word, number in map(str.split, table.read_text().splitlines())})
    return total.most_common(1)[0]


Path("texts").mkdir(exist_ok=True)
for name, text in TEXTS.items():
    if not (path := Path(f"texts/{name}.txt")).exists():
        path.write_text(text.replace(" ", "\n"))

with Session():
    sort, units = shell.with_options(cache=True), []
    for name in TEXTS:
        units.append(sort.distribute(["sort", Input(f"texts/{name}.txt"), "-o", Output(f"sorted/{name}.txt")]))
        units.append(count.distribute(Input(f"sorted/{name}.txt"), Output(f"counts/{name}.txt")))
    units.append(commonest.distribute(Input("counts")))  # It waits for all that is written into the folder.
    word, times = units[-1].result()
    print(f"{word!r} occurs {times} times; {sum(not unit.cached for unit in units)} of {len(units)} units ran")
