"""Finds which joints of the state may follow which of the action, and how many rows later they do."""

import functools
from typing import NamedTuple

import numpy as np

from beam_envlog._model._columns import Array
from beam_envlog.operations._scores._joints import Curves, Joint, ratio

_MOST_FIELDS, _MOST_COMPARED = 4, 6
_SPAN = 3  # Movements over this many rows are compared, as those of single rows are mostly noise.
_LONGEST_SECONDS, _LONGEST_ROWS = 2, 45
_QUICK_FACTORS = (1, 3, 5, 9, 15)  # A transform is quick if its size is one of these times a power of two.


class Pairing(NamedTuple):
    """Lines of `Curves`. Where an action `is_change`, it is compared with the change of its state."""

    actions: tuple[int, ...]
    states: tuple[int, ...]
    is_change: tuple[bool, ...]


@functools.lru_cache(maxsize=64)
def pairings(joints: tuple[Joint, ...]) -> tuple[Pairing, ...]:
    """All that the names, the groups and the widths allow. The data then shows which one is true."""
    actions = [line for line, joint in enumerate(joints) if joint.is_action]
    states = [line for line, joint in enumerate(joints) if not joint.is_action]
    fields = list(dict.fromkeys(joints[line].field for line in sorted(states, key=lambda own: not joints[own].kind)))
    by_field = [[line for line in states if joints[line].field == field] for field in fields[:_MOST_FIELDS]]
    by_place = [list(zip(actions, own)) for own in [states] * (len(states) == len(actions)) + by_field]
    named = _alike(actions, states, [(joint.name, 0) for joint in joints])
    places = [
        sum(own.group == joint.group for own in joints[:line] if own.role == joint.role)
        for line, joint in enumerate(joints)
    ]
    grouped = _alike(actions, states, [(joint.group, place) for joint, place in zip(joints, places)])
    stated = max(named, grouped, key=len)
    found = (
        Pairing(
            tuple(action for action, _ in pairs),
            tuple(state for _, state in pairs),
            tuple(_is_change(joints[action], joints[state], guess) for action, state in pairs),
        )
        for pairs in ([stated] if 2 * len(stated) > len(actions) else [stated, *by_place])
        for guess in (False, True)
        if pairs
    )
    return tuple(dict.fromkeys(found))


def _alike(actions: list[int], states: list[int], labels: list[tuple[str, int]]) -> list[tuple[int, int]]:
    by_label = {labels[line]: line for line in states if labels[line][0]}
    return [(line, by_label[labels[line]]) for line in actions if labels[line] in by_label]


def _is_change(action: Joint, state: Joint, guess: bool) -> bool:
    return not state.is_change and (action.is_change if action.kind else guess)


def moments(curves: Curves, pairing: Pairing) -> Array:
    """`Curves.moments` of each command, and of the state or its change in the row after."""
    actions, states, changed = map(np.array, pairing)
    commands, results = curves.values[actions], curves.values[states]
    commands -= curves.steps[actions]
    results[changed] = curves.steps[states[changed]]
    return curves.moments(commands, results)


def longest_lag(curves: Curves) -> int:
    return max(curves.rows_in(_LONGEST_SECONDS), _LONGEST_ROWS)


def lags(curves: Curves, pairing: Pairing) -> tuple[Array, Array]:
    """For each episode, the rows by which the state trails the action, and the correlation at that lag."""
    commands, results = _movements(curves, pairing)
    found, longest = np.zeros((2, len(curves.lengths))), longest_lag(curves)
    classes = np.ceil(2 * np.log2(curves.lengths))  # Episodes of like lengths are padded and transformed together.
    for own in np.unique(classes):
        episodes = np.flatnonzero(classes == own)
        lengths = curves.lengths[episodes, np.newaxis]
        places = np.arange(lengths.max())
        rows, is_real = curves.starts[episodes, np.newaxis] + np.minimum(places, lengths - 1), places < lengths
        a, b = (values.take(rows, axis=1) * is_real for values in (commands, results))
        found[:, episodes] = _peaks(_correlations(a, b, lengths, max(1, min(longest, len(places) // 2))))
    return found[0], found[1]


def _movements(curves: Curves, pairing: Pairing) -> tuple[Array, Array]:
    """Those of each episode's clearest joints, on one scale and with their spikes flattened."""
    actions, states = np.array(pairing.actions), np.array(pairing.states)
    merit = (1 + curves.clarity[states]) * curves.moves[states] * (curves.ranges[actions] > 0)
    merit *= np.minimum(1, np.where(curves.clarity[actions] > 0, curves.clarity[actions], 1) / np.maximum(merit, 1))
    chosen = np.argsort(-merit, axis=0, kind="stable")[:_MOST_COMPARED]
    is_used, count = np.take_along_axis(merit, chosen, axis=0) > 0, len(curves.positions)

    def of(lines: Array, is_change: Array) -> Array:
        values = curves.values.take(curves.by_row(lines[chosen] * count) + np.arange(count))
        moves = np.zeros_like(values)
        moves[:, _SPAN:] = values[:, _SPAN:] - values[:, :-_SPAN]
        if is_change.any():
            sums = sum(values[:, shift : shift - _SPAN] for shift in range(_SPAN))
            np.copyto(moves[:, _SPAN:], sums, where=curves.by_row(is_change[chosen])[:, _SPAN:])
        moves[:, curves.positions < _SPAN] = 0
        scales = ratio(is_used * curves.live_rows, 2 * curves.total(np.abs(moves)))
        return np.asarray(np.tanh(moves * curves.by_row(scales)))

    return of(actions, np.array(pairing.is_change)), of(states, np.zeros(len(states), bool))


def _correlations(a: Array, b: Array, lengths: Array, longest: int) -> Array:
    """For each episode and each lag from `-longest` up, over the rows that overlap, if those are at least half."""
    fft, shifts = np.fft, np.arange(-longest, longest + 1)  # To import SciPy's takes longer than it saves.
    size = min(odd << ((a.shape[2] + longest - 1) // odd).bit_length() for odd in _QUICK_FACTORS)
    products = fft.irfft((fft.rfft(a, size).conj() * fft.rfft(b, size)).sum(axis=0), size)[:, shifts]
    energy = np.ones_like(products, np.float64)
    for values, cut in ((a, shifts), (b, -shifts)):
        sums = np.pad(np.cumsum((values * values).sum(axis=0), axis=1, dtype=np.float64), ((0, 0), (1, 0)))
        starts, stops = np.minimum(_SPAN + (-cut).clip(0), lengths), (lengths - cut.clip(0)).clip(0)
        overlap = np.take_along_axis(sums, stops, axis=1) - np.take_along_axis(sums, starts, axis=1)
        energy *= np.where(overlap > sums[:, -1:] / 10, overlap, 0)
    return np.where(np.abs(shifts) <= lengths // 2, ratio(products, np.sqrt(energy)), np.nan)


def _peaks(correlations: Array) -> tuple[Array, Array]:
    """Motion that repeats has several peaks, so a far one must be clearly higher than a near one."""
    left, middle, right = correlations[:, :-2], correlations[:, 1:-1], correlations[:, 2:]
    shifts = np.arange(middle.shape[1]) - middle.shape[1] // 2
    is_peak = (middle > left) & (middle >= right) & (left > 0) & (right > 0)
    best = np.where(is_peak, middle - 0.1 * np.abs(shifts) / _LONGEST_ROWS, -np.inf).argmax(axis=1)
    left, middle, right, is_peak = (own[np.arange(len(best)), best] for own in (left, middle, right, is_peak))
    between = ratio(right - left, 2 * (2 * middle - left - right))
    return np.where(is_peak, shifts[best] + between, 0), np.where(is_peak, middle, 0)
