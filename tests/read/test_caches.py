"""What is kept in memory, and in scratch files, between reads."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import EXAMPLE

from beam_envlog import UsageError, open_episodes
from beam_envlog._system._cache import Cache

MB = 10**6


def held(cache, keys):
    return "".join(key for key in keys if cache.get(key) is not None)


def test_what_was_used_longest_ago_makes_room():
    cache = Cache(3 * MB + MB // 2)
    for key in "abc":
        cache.put(key, key, MB)
    cache.get("a")
    cache.put("d", "d", MB)
    assert held(cache, "abcd") == "acd"
    cache.put("d", "larger", MB + 1000)
    assert (held(cache, "abcd"), cache.get("d")) == ("acd", "larger")
    cache.discard("c")
    assert held(cache, "abcd") == "ad"


@pytest.mark.parametrize("capacity", [-5, 0, MB])
def test_a_value_that_is_too_large_is_held_alone(capacity):
    cache = Cache(capacity)
    cache.put("a", 1, 0)
    cache.put("b", 2, 2 * MB)
    assert held(cache, "ab") == "b"


def test_a_fork_keeps_the_values_unless_a_thread_was_changing_them():
    cache = Cache(MB)
    cache.put("a", 1, 0)
    cache.unlock()
    assert held(cache, "a") == "a"
    cache._lock.acquire()
    cache.unlock()
    assert held(cache, "a") == ""


def test_threads_share_it():
    cache = Cache(10 * MB + MB // 2)

    def use(start):
        for number in range(start, start + 5000):
            cache.put(number % 37, number % 37, MB)
            assert cache.get(number % 41) in (None, number % 41)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(use, range(4)))
    assert sum(cache.get(key) is not None for key in range(37)) == 10


def test_samples_are_refused_where_the_calls_of_posix_are_lacking(monkeypatch):
    """The missing function stands in for Windows."""
    monkeypatch.delattr(os, "pwrite")
    with pytest.raises(UsageError, match="WSL"):
        open_episodes(EXAMPLE).samples(["action"])[0]
