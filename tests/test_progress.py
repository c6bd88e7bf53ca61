from contextlib import contextmanager

from npucc import progress


def test_tasks_reach_a_reporter_only_while_it_is_installed():
    events = []

    @contextmanager
    def reporter(description, total):
        events.append((description, total))
        yield events.append

    with progress.reporting(reporter), progress.task("Timing", total=3) as advance:
        advance()
        advance(2)
    with progress.task("Unseen") as advance:
        advance()
    assert events == [("Timing", 3), 1, 2]
