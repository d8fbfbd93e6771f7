import pytest

from sbx.programs.states import Answered, Asked, Ended, Interrupted, Looked, Prompted, Run, Typed, advance

FINAL = [Asked(False), Answered("final")]
TOOL = [Asked(False), Answered("tool")]
MOVING = {"has_moved": True, "has_new_words": True}


def looks(count, **seen):
    return [Looked(1, **{"uptime": 100} | seen)] * count


WAITING = [*FINAL, *looks(3)]


def after(*events, **start):
    run = Run(**start)
    for event in (*looks(1), *events):
        run = advance(run, event)
    return run


def test_it_waits_soon_after_a_final_answer():
    assert after(*FINAL, *looks(2)).state == "working"
    assert after(*FINAL, *looks(3)).state == "waiting"


@pytest.mark.parametrize(
    "events",
    [
        pytest.param(looks(100, is_blank=True), id="it has drawn nothing yet"),
        pytest.param(looks(100, cpu=0.9), id="it is still loading"),
        pytest.param([*WAITING, Prompted(), *looks(10)], id="it has just got a prompt"),
        pytest.param([Asked(False), Answered("text"), *looks(10)], id="only its title has come"),
        pytest.param([Asked(False), *looks(900)], id="the model thinks"),
        pytest.param([*TOOL, *looks(900, has_moved=True)], id="a spinner"),
        pytest.param([*TOOL, *looks(900, latest_job=101)], id="a silent build"),
        pytest.param([*TOOL, *looks(60, cpu=1)], id="it is slow to start a tool"),
        pytest.param([*TOOL, *looks(900, uses_host=True)], id="a tool on the host"),
        pytest.param([*TOOL, *FINAL, *looks(900, **MOVING)], id="a title is answered during a tool"),
        pytest.param([Asked(False), Answered("unknown"), *looks(900, **MOVING)], id="an unreadable answer"),
        pytest.param([*WAITING, Typed(), Asked(True)], id="a key leads to a call"),
        pytest.param([*WAITING, Asked(True), Answered("tool")], id="it goes on by itself"),
        pytest.param([*TOOL, *looks(20), *looks(1, latest_job=101)], id="its question was answered"),
        pytest.param([*looks(20), *looks(4, **MOVING)], id="one with no known model prints again"),
        pytest.param([*FINAL, *looks(10, reads_keys=False)], id="it is about to exit"),
        pytest.param([*TOOL, Looked(8 * 3600)], id="the host has slept"),
        pytest.param([*TOOL, *looks(10), Interrupted(False), *looks(10)], id="a snapshot froze it"),
        pytest.param([Answered("refused", 429), *looks(30, **MOVING)] * 2, id="it retries for a while"),
    ],
)
def test_it_is_working(events):
    assert after(*events).shown == ("working", None)


@pytest.mark.parametrize(
    "events",
    [
        pytest.param(looks(15), id="it was started with no prompt"),
        pytest.param([*FINAL, *looks(3, has_moved=True)], id="its prompt sparkles"),
        pytest.param([*FINAL, *looks(900, **MOVING)], id="it shows a clock"),
        pytest.param([*WAITING, *[Typed(), *looks(1, **MOVING)] * 50], id="the user types"),
        pytest.param([*TOOL, *[Typed(), *looks(1, **MOVING)] * 15], id="the user goes through a menu"),
        pytest.param([*WAITING, Asked(True), *looks(5), Answered("final")], id="a summary in the background"),
        pytest.param([*WAITING, Asked(False), Answered("refused", 429)], id="that one is refused"),
        pytest.param([*TOOL, *looks(110, latest_job=50, cpu=1)], id="a question beside a busy server"),
        pytest.param(
            [*TOOL, Asked(True), Answered("final"), *looks(3, latest_job=101)], id="a server is left"
        ),
        pytest.param([Asked(False), Interrupted(True), *looks(15)], id="its call died with the supervisor"),
    ],
)
def test_it_is_waiting(events):
    assert after(*events).shown == ("waiting", None)


def test_one_that_takes_no_input_works_until_it_ends():
    assert after(*FINAL, *looks(900), converses=False).state == "working"
    assert after(Prompted(), *FINAL, *looks(3), converses=False).state == "waiting"


def test_it_waits_for_as_long_as_an_approval_is_held():
    held = [*TOOL, *looks(100, is_held=True)]
    assert after(*held).shown == ("waiting", "a request needs your approval")
    assert after(*held, *looks(1)).shown == ("working", None)


@pytest.mark.parametrize(
    "events",
    [[Answered("refused", 401), *looks(30, **MOVING)] * 3, [Answered("refused", 401), *looks(15)]],
    ids=["it keeps trying", "it gives up"],
)
def test_a_model_that_refuses_is_a_failure_until_it_answers(events):
    assert after(*events, *looks(50, **MOVING)).shown == (
        "failed",
        "its calls of the model fail with status 401",
    )
    assert after(*events, *TOOL).shown == after(*events, Prompted()).shown == ("working", None)


def test_nothing_changes_after_its_end():
    assert after(*looks(1, is_held=True), Ended("done"), Prompted(), *TOOL).shown == ("done", None)
