"""One seed: a thread for each side's steps, faults meanwhile, and the checks."""

import concurrent.futures
import contextlib
import shutil
import threading
import time
from random import Random

from tests.random_sync import checks
from tests.random_sync.hands import Hands, words_in
from tests.random_sync.steps import MIXES, User

_STEPS = 15
# How many steps may pass an event that is not over. A slow engine would otherwise meet its faults at rest.
_LEAD = 6


class Play:
    def __init__(self, seed, driver, ledger):
        self._driver, self._ledger, self._random = driver, ledger, Random(seed)
        self._mix = list(MIXES)[seed % len(MIXES)]
        self._hands = Hands(str(driver.project), str(driver.top / "spare"))
        self._host, self._guest = (
            User(side, hands, ledger, Random(f"{side} {seed}"), self._mix, driver.PACE)
            for side, hands in (("host", lambda: self._hands), ("guest", lambda: driver.hands))
        )

    def run(self, templates):
        template = self._random.choices(templates, [3, 1])[0]
        self._ledger.note("seed", f"{self._mix}, {template.name}")
        shutil.copytree(template, self._driver.project, symlinks=True, dirs_exist_ok=True)
        self._hands.git("", ["update-index", "--refresh"])
        self._ledger.written |= dict.fromkeys(words_in("".join(self._hands.files().values())), 0)
        self._driver.start()
        self._take_steps()
        self._judge()

    def _take_steps(self):
        random, users, ended = self._random, (self._host, self._guest), threading.Event()
        events = ["settle", "save", "fsck", "fsck", random.choice(["turn", "settle"])]
        events += self._driver.choose_faults(random)
        plan = sorted((random.randrange(2 * _STEPS), event) for event in events)
        moment = 0

        def taken():
            return sum(user.steps_taken for user in users)

        def must_wait():
            return taken() > moment + _LEAD and not ended.is_set()

        with concurrent.futures.ThreadPoolExecutor(3) as threads, contextlib.ExitStack() as at_end:
            at_end.callback(ended.set)
            running = [threads.submit(user.take_steps, _STEPS, must_wait) for user in users]
            if random.random() < 0.5:
                self._ledger.note("host", "polls git status")
                threads.submit(self._poll_status, ended)
            for moment, event in plan:
                while taken() < moment and not all(each.done() for each in running):
                    time.sleep(0.005)
                time.sleep(random.random() * 0.03 * self._driver.PACE)
                self._happen(event)
            moment = 2 * _STEPS
            for each in running:
                each.result()

    def _poll_status(self, ended):
        while not ended.wait(0.05 * self._driver.PACE):
            self._hands.git("", ["status", "--porcelain"])

    def _happen(self, event):
        driver, ledger = self._driver, self._ledger
        ledger.note("sync", event)
        match event:
            case "settle" | "save":
                driver.settle(save=event == "save")
            case "turn":
                driver.begin_turn()
            case "fsck":
                self._fsck()
            case _:
                ledger.had_fault = True
                self._fault(event)
                self._fsck()
        ledger.note("sync", f"{event} is over")

    def _fault(self, fault):
        driver, ledger, guest = self._driver, self._ledger, self._guest
        if fault not in ("crash", "damage"):
            driver.disconnect(fault)
            time.sleep(self._random.random() * 0.15)
            driver.reconnect()
            return
        with guest.busy:  # the fault may destroy the evidence
            checks.no_secret_crossed(ledger, driver.hands, driver.guest_state)
        if fault == "crash":
            time.sleep(self._random.random() * 0.1 * driver.PACE)
            driver.crash()
        with guest.busy:
            if fault == "damage":
                guest.damage_repository()
            with self._host.busy:
                checks.forfeit_what_only_the_guest_has(ledger, self._hands)
            if fault == "crash":
                driver.boot(self._random)
            guest.conclude()
            driver.settle()

    def _fsck(self):
        with self._host.busy:
            checks.host_is_sound(self._ledger, self._hands, self._driver.frozen)

    def _judge(self):
        driver, ledger, hands = self._driver, self._ledger, self._hands
        self._host.conclude()
        self._guest.conclude()
        # The second is for what the first brought about, such as a conflict's copy or a new ignore rule.
        driver.settle()
        driver.settle()
        earlier = checks.view(hands), checks.view(driver.hands)
        driver.settle(save=True)
        host, guest = later = checks.view(hands), checks.view(driver.hands)
        waiting = driver.waiting()
        ledger.note("sync", f"waiting: {waiting}")
        checks.at_rest(ledger, earlier, later)
        checks.files_agree(ledger, hands, host, guest, waiting)
        checks.repositories_agree(ledger, driver.hands, host, guest, waiting)
        checks.one_copy_for_each_conflict(ledger, host)
        checks.no_secret_crossed(ledger, driver.hands, driver.guest_state)
        driver.stop()
        checks.host_is_sound(ledger, hands)
        checks.no_lock_is_left(ledger, hands)
        checks.commits_stay(ledger, hands)
        checks.worktree_branch_stays(ledger, hands)
        checks.contents_stay(ledger, host, guest, driver.kept())
