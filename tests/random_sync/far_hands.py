"""The guest's `Hands`, which are in a process that a crash can kill."""

import json


class CrashedError(Exception):
    """The call may have done all of its work, or some, or none."""


class FarHands:
    def __init__(self, requests, answers):
        self._requests, self._answers = requests, answers

    def __getattr__(self, name):
        def call(*arguments):
            try:
                print(json.dumps([name, arguments]), file=self._requests, flush=True)
                number, answer = json.loads(self._answers.readline())
            except (OSError, ValueError):
                raise CrashedError from None
            if number:
                raise OSError(number, answer)
            return answer

        return call
