"""A seeded writer for a synced folder: writers.py SIDE SEED STEPS. It prints each write once it is done.

Every write adds a word to what was there, so a word that is in no file afterwards was lost by the sync.
"""

import contextlib
import os
import random
import sqlite3
import sys
import time


def append(name, word):
    with open(f"{name}.log", "a") as file:
        file.write(f"{word}\n")


def create(name, word):
    os.makedirs(name, exist_ok=True)
    with open(f"{name}/{word}.new", "w") as file:
        file.write(f"{word}\n")
    os.rename(f"{name}/{word}.new", f"{name}/{word}")


def insert(name, word):
    with contextlib.closing(sqlite3.connect(f"{name}.db", timeout=60, isolation_level=None)) as database:
        database.execute(f"pragma journal_mode={'wal' if name < 'c' else 'delete'}")
        database.execute("create table if not exists words(word)")
        database.execute("insert into words values(?)", [word])


def words_in(top):
    found = set()
    for path in top.rglob("*"):
        if path.is_file() and ".git" not in path.parts:
            if ".db" not in path.name:
                found.update(path.read_text().split())
                continue
            with contextlib.closing(sqlite3.connect(path)) as database:
                assert database.execute("pragma integrity_check").fetchall() == [("ok",)], path
                if database.execute("select * from sqlite_master").fetchall():
                    found.update(word for (word,) in database.execute("select word from words"))
    return found


def main(side, seed, steps):
    chance = random.Random(f"{side}{seed}")
    for number in range(int(steps)):
        word = f"{side}-{seed}-{number}"
        chance.choice([append, create, insert])(chance.choice("abcd"), word)
        print(word, flush=True)
        time.sleep(chance.choice([0, 0, 0.002, 0.02]))


if __name__ == "__main__":
    main(*sys.argv[1:])
