"""A store back end in memory."""

from collections import defaultdict

from pilot.model.records import FORMAT_VERSION
from pilot.store.backends.base import LOGS, TABLES, Above, Contains, Prefix


def _matches(value, condition):
    if isinstance(condition, list):
        return value in condition
    if isinstance(condition, Above):
        return value is not None and value > condition.value
    if isinstance(condition, Prefix):
        return value.startswith(condition.text)
    if isinstance(condition, Contains):
        return value is not None and condition.text.lower() in value.lower()
    return value == condition


class MemoryBackend:
    def __init__(self):
        self.tables = {table: {} for table in TABLES}  # by session and uid
        self.logs = {log: defaultdict(dict) for log in LOGS}  # by session
        self.notices = defaultdict(list)  # by agent

    def format_version(self):
        return FORMAT_VERSION

    def value_folder(self):
        return None

    def verify(self):
        pass

    def insert(self, table, session, row):
        if absent := (session, row[0]) not in self.tables[table]:
            self.put(table, session, [row])
        return absent

    def put(self, table, session, rows):
        names = ("session", "uid", "version", "body", *TABLES[table])
        for row in rows:
            stored = self.tables[table].get((session, row[0]))
            if stored is None or self.replaces(table, row[1], stored["version"]):
                self.tables[table][session, row[0]] = dict(zip(names, (session, *row), strict=True))

    def replaces(self, table, new, old):
        return new > old

    def _select(self, table, where):
        rows = list(self.tables[table].values())
        for name, condition in where.items():
            rows = [row for row in rows if _matches(row[name], condition)]
        return rows

    def find(self, table, where, fields, order=None, descending=False, limit=None, skip=0):
        rows = self._select(table, where)
        if order is not None:
            rows.sort(key=lambda row: (row[order] is not None, row[order]), reverse=descending)
        return [tuple(row[name] for name in fields) for row in rows[skip:][:limit]]

    def count(self, table, where):
        return len(self._select(table, where))

    def delete(self, table, where):
        if table in LOGS:
            self.logs[table].pop(where["session"], None)
            return
        for row in self._select(table, where):
            del self.tables[table][row["session"], row["uid"]]

    def send(self, session, writer, number, body):
        self.logs["inbox"][session].setdefault((writer, number), body)

    def inbox(self, session, known):
        return [(*key, body) for key, body in self.logs["inbox"][session].items() if key not in known]

    def discard(self, session, batches):
        for key in batches:
            self.logs["inbox"][session].pop(key, None)

    def append(self, session, number, body, orders):
        if free := self.is_free(session, number):
            self.logs["journal"][session][number] = body, dict(orders)
        return free

    def is_free(self, session, number):
        return number not in self.logs["journal"][session]

    def _entries(self, session, after):
        return sorted(item for item in self.logs["journal"][session].items() if item[0] > after)

    def journal(self, session, after, limit, durable=0):
        return [(number, body) for number, (body, _) in self._entries(session, after)[:limit]]

    def orders(self, session, agent, after, durable=0):
        return [(number, orders[agent]) for number, (_, orders) in self._entries(session, after) if agent in orders]

    def announce(self, session, notices):
        for agent, notice in notices.items():
            self.notices[agent].append(notice)

    def trim(self, session, through):
        entries = self.logs["journal"][session]
        for number in [number for number in entries if number <= through]:
            del entries[number]

    def close(self):
        pass
