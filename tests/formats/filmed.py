"""A made-up recording whose every picture and joint says when it was made, for checking rows."""

import functools

import numpy as np
from formats import bags

TOPICS = {
    "observation/state": "/joints.position",
    "action": "/leader",
    "observation/images/top": "/top",
    "task": "/say",
}
FLAGS = [f"--topic={field}={topic}" for field, topic in TOPICS.items()]


def picture(number):
    """Its eight bands are the bits of its number, which survive any codec."""
    bands = np.uint8([255 * (number >> bit & 1) for bit in range(8)]).repeat(8)
    return np.ascontiguousarray(np.broadcast_to(bands[:, None, None], (64, 64, 3)))


def number_of(pixels):
    return sum(int(pixels[8 * bit + 4].mean() > 127) << bit for bit in range(8))


def frame_time(number):
    return 0.0031 + number / 29.97 + 0.004 * np.sin(number * 1.7) * (number > 0)


@functools.cache
def _jpeg(number):
    return bags.compressed("", 0, picture(number)).fields["data"]


def messages(seconds=1.0, lost=(), skew=0.0):
    """Joints come at 100 Hz in changing orders, and commands at 20 Hz. Frames jitter, and arrive 40 ms late."""
    yield bags.plain("/say", bags.at(0), "wave")
    for tick in range(round(seconds * 100) + 3):
        positions = {"lift": float(tick), "grip": -float(tick)}
        yield bags.joints("/joints", bags.at(tick / 100), dict(sorted(positions.items(), reverse=tick % 2 == 0)))
    for tick in range(round(seconds * 20) + 1):
        yield bags.joints("/leader", bags.at(tick / 20), {"grip": -float(tick), "lift": float(tick)})
    for number in (own for own in range(round(seconds * 30)) if own not in lost):
        taken = frame_time(number)
        yield bags.compressed("/top", bags.at(taken + 0.04), _jpeg(number), bags.at(taken + skew))


def row(number, delay=0.0):
    """The state and the action that go with a frame."""
    joint, command = (int((frame_time(number) + delay) * rate) for rate in (100, 20))
    return [joint, -joint], [command, -command]
