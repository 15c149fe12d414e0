"""Two worker processes add, replace, remove, erase and search as many owners, and are killed in mid-add.

Every version of every document has a word of its own, so a hit says whose it is and when it was written.
"""

import json
import os
import random
import subprocess
import sys
from collections import Counter, defaultdict
from contextlib import ExitStack

from tests.support.programs import ROOT

SEED, STEPS = int(os.environ.get("ROUNDEL_SEED", 1)), int(os.environ.get("ROUNDEL_STEPS", 80))
OWNERS = [("tenant", "", tenant) for tenant in "abc"] + [("user", user, tenant) for user in "ab" for tenant in "abc"]


class Machine:
    def __init__(self, workers):
        self.workers, self.random = workers, random.Random(SEED)
        self.documents = defaultdict(dict)  # by owner and name: the word and the size
        self.words, self.outcomes = ["none"], Counter()

    def ask(self, verb, owner, **fields):
        worker = self.random.choice(self.workers)
        order = {"verb": verb, **dict(zip(("per", "user", "tenant"), owner, strict=True)), **fields}
        print(json.dumps(order), file=worker.stdin, flush=True)
        return json.loads(worker.stdout.readline())

    def step(self):
        owner, name = self.random.choice(OWNERS), self.random.choice("xyz")
        rules = {self.add: 9, self.kill: 2, self.remove: 3, self.erase: 1}
        self.random.choices(list(rules), rules.values())[0](owner, name)
        self.check(owner)
        self.check(self.random.choice(OWNERS))

    def new_word(self):
        self.words.append(f"w{len(self.words):05}")
        return self.words[-1]

    def add(self, owner, name):
        word, size = self.documents[owner][name] = self.new_word(), self.random.choice([1, 2, 5, 40])
        self.ask("add", owner, name=name, size=size, word=word)

    def kill(self, owner, name):
        word, size = self.new_word(), self.random.randrange(201, 230)
        ended = self.ask("add", owner, name=name, size=size, word=word, dies_after=self.random.randint(1, 6))
        is_new = (name, word) in map(tuple, self.ask("search", owner, word=word))
        assert is_new or ended == "killed"
        if is_new:
            self.documents[owner][name] = word, size
        self.outcomes["new" if is_new else "old"] += ended == "killed"

    def remove(self, owner, name):
        self.documents[owner].pop(name, None)
        self.ask("remove", owner, name=name)

    def erase(self, owner, name):
        for each in OWNERS:
            if each == owner or (owner[0] == "tenant" and each[2] == owner[2]):
                self.documents[each].clear()
        self.ask("erase", owner)

    def check(self, owner):
        own = self.documents[owner]
        assert self.ask("list", owner) == {name: size for name, (_, size) in own.items()}
        word = self.random.choice([self.random.choice(self.words), *(word for word, _ in own.values())])
        hits = Counter(map(tuple, self.ask("search", owner, word=word)))
        assert hits.keys() <= {(name, its) for name, (its, _) in own.items()}
        assert hits.total() == min(100, sum(size for _, size in own.values()))
        for name, (its, size) in own.items():
            assert its != word or hits[name, word] == min(100, size)


def test_no_hit_crosses_owners_no_removed_text_returns_and_a_kill_leaves_the_old_or_the_new(url):
    command = [sys.executable, "-m", "tests.knowledge.worker", url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        machine = Machine([stack.enter_context(subprocess.Popen(command, cwd=ROOT, **pipes)) for _ in range(2)])
        for _ in range(STEPS):
            machine.step()
    assert machine.outcomes["old"] and machine.outcomes["new"]
