from sbx.guest.sessions import Replay


def replayed(start):
    replay = Replay(64)
    replay.add(start)
    for number in range(100):
        replay.add(b"\x1b[1mline %d\n" % number)
    return replay.contents()


def test_it_is_bounded_and_ends_with_the_latest_output():
    assert len(replayed(b"")) < 128
    assert replayed(b"").endswith(b"line 99\n")


def test_modes_outlive_the_output_that_set_them():
    start = b"\x1b[>1u\x1b[?2004h\x1b[?1049h\x1b[>5u"
    assert replayed(b"hello" + start).startswith(start)


def test_modes_that_were_switched_off_stay_off():
    contents = replayed(b"\x1b[?1049h\x1b[>1u\x1b[<u\x1b[?1049l\x1b[?1000h\x1b[?1000l")
    assert not any(each in contents for each in (b"1049", b">1u", b"1000h"))
