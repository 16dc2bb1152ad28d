import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardkit as sk
from shardkit import executors
from shardkit.executors import dask_client, ordered_map


def test_results_keep_their_order_though_the_first_finishes_last():
    second_done = threading.Event()

    def work(number):
        second_done.set() if number else second_done.wait()
        return number * 10

    with ThreadPoolExecutor(2) as executor:
        assert list(ordered_map(executor, work, range(5), ahead=3)) == [0, 10, 20, 30, 40]


def test_it_takes_no_more_items_than_it_may_hold():
    items = iter(range(100))
    with ThreadPoolExecutor(2) as executor:
        assert next(ordered_map(executor, str, items, ahead=4)) == "0"
    assert next(items) == 4


def test_a_tasks_own_error_comes_through_as_it_is():
    with ThreadPoolExecutor(1) as executor, pytest.raises(ZeroDivisionError):
        list(ordered_map(executor, lambda number: 1 / number, [1, 0], ahead=2))


def test_a_missing_dask_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(sk.ShardkitError, match=r"shardkit\[dask\]"), dask_client("unused"):
        pass


def test_a_scheduler_that_is_not_there_is_named(monkeypatch):
    monkeypatch.setattr(executors, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(sk.ShardkitError, match=address), dask_client(address):
            pass
