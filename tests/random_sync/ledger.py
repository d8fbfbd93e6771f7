"""What the users did and were told. The checks hold the outcome against it."""

import collections
import itertools
import time
from typing import NamedTuple

from tests.random_sync import project


class Commit(NamedTuple):
    side: str
    repository: str
    ref: str
    id: str


class Ledger:
    """Threads share it. Each change is one operation on a container, and readers copy first."""

    def __init__(self):
        self.began = time.monotonic()
        self.log = []
        # The name of a check, and what it found.
        self.failures = []
        self.numbers = itertools.count(project.FIRST_NUMBER)
        # When the writing of each word began.
        self.written = {}
        self.replaced = set()
        # Words that the guest began to write before this may be gone, by a crash or a git command.
        self.guest_words_count_from = 0
        self.commits = []
        # The repository, ref and commit of all that a step took off a branch. No ref stands for any.
        self.dropped = set()
        # Commits and stashes that only the guest had when its disk or repository was damaged.
        self.forfeited = set()
        self.stashes = []
        # The blobs that each path in `by-host` and `by-guest` has had, in order. None is a deletion.
        self.staged = collections.defaultdict(list)
        # The side, start and end of each step that may unstage or revert what the other side did.
        self.upheavals = []
        # The value that the host's linked worktree last gave its branch.
        self.worktree_tip = None
        self.had_fault = False

    def note(self, who, what):
        self.log.append(f"{time.monotonic() - self.began:7.3f} {who:5} {what}")

    def fail(self, check, what):
        if (check, what) not in self.failures:
            self.failures.append((check, what))
            self.note("CHECK", f"{check}: {what}")
