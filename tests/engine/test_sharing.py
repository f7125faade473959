import pytest

from xrfmap.engine.sharing import Slots


@pytest.fixture
def slots():
    slots = Slots()
    slots.threads = {"big": 3, "small": 1}
    return slots


def take_all(slots, job):
    return list(iter(lambda: slots.take(job), None))


def test_one_job_fills_each_worker_by_its_threads(slots):
    assert sorted(take_all(slots, "a")) == ["big"] * 6 + ["small"] * 2


def test_a_new_job_gets_its_share_at_once_and_the_old_one_shrinks_to_its_own(slots):
    first = take_all(slots, "a")
    assert len(take_all(slots, "b")) == 4
    for worker in first[:5]:
        slots.give_back("a", worker)
    assert len(take_all(slots, "a")) == 1


def test_a_block_that_runs_alone_waits_for_the_others_and_holds_them_back(slots):
    worker = slots.take("a")
    assert slots.take("b", alone=True) is slots.take("a") is None
    slots.give_back("a", worker)
    assert slots.take("b", alone=True)
    assert slots.take("a") is slots.take("c", alone=True) is None
    slots.leave("c")
    slots.leave("b")
    assert slots.take("a")


def test_workers_may_come_and_go_while_blocks_are_in_flight(slots):
    take_all(slots, "a")
    slots.threads = {"big": 3, "new": 2}
    slots.give_back("a", "small")
    slots.give_back("a", "small")
    assert take_all(slots, "a") == ["new"] * 4
