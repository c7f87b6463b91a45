"""Scores of how the state follows its command: how closely, and how much later."""

import numpy as np

from beam_envlog._model import _roles
from beam_envlog._model._columns import Array
from beam_envlog.operations._scores import _pairing, _peers
from beam_envlog.operations._scores._evidence import Evidence
from beam_envlog.operations._scores._joints import Curves, ratio
from beam_envlog.operations._scores._peers import Peers, usual
from beam_envlog.operations._scores._score import Score, Seen, Summaries, Suspect, Table, Verdict

_LOOSE, _CLOSE = 0.5, 0.7  # These are correlations.
_LEAST_SHIFT_ROWS, _LEAST_SHIFT_SECONDS = 2.5, 0.12
_COST_OF_A_ROW = 0.01  # A wrong pairing can fit motion that repeats, but only at a long lag.
_NOT_FOLLOWED = "its state does not follow its action"


def _measure(seen: Seen) -> Table:
    return _peers.measured(seen, _summary)


def _summary(curves: Curves) -> Table:
    table, is_open = Table(), np.ones(len(curves.lengths), bool)
    for number, pairing in enumerate(_pairing.pairings(curves.joints)):
        lags, fits, moments = np.zeros(len(is_open)), np.zeros(len(is_open)), np.zeros((5, 1, len(is_open)), np.float32)
        if is_open.any():  # Once a pairing clearly fits an episode, no other is tried on it.
            lags, fits, moments = (
                own * is_open for own in (*_pairing.lags(curves, pairing), _pairing.moments(curves, pairing))
            )
            is_open &= (fits < _CLOSE) | (2 * (moments[4] > _CLOSE).sum(axis=0) <= (moments[4] != 0).sum(axis=0))
        table |= {f"lag{number}": lags, f"fit{number}": fits, f"moments{number}": moments.transpose(2, 0, 1)}
    return table


def _followed(summaries: Summaries) -> list[tuple[Peers, int, _pairing.Pairing]]:
    """For each set of peers, the pairing that fits its usual episode best, if any does."""
    found = []
    for peers in _peers.by_source(summaries):
        pairings = _pairing.pairings(peers.joints)
        merits = [
            np.median(peers[f"fit{number}"] - _COST_OF_A_ROW * np.abs(peers[f"lag{number}"]))
            for number in range(len(pairings))
        ]
        if not merits or np.median(peers[f"fit{(best := int(np.argmax(merits)))}"]) < _LOOSE:
            continue
        # A single joint that moves before its supposed command resembles that only by chance.
        if len(pairings[best].actions) > 1 or np.median(peers[f"lag{best}"]) > -_LEAST_SHIFT_ROWS:
            found.append((peers, best, pairings[best]))
    return found


def _judge_lag(summaries: Summaries) -> Verdict:
    values, suspects = np.full(len(summaries), np.nan), {}
    reasons = np.full(len(summaries), _NOT_FOLLOWED, object)
    for peers, number, pairing in summaries.once(_followed):
        lags, fits = peers[f"lag{number}"], peers[f"fit{number}"]
        is_known = fits >= max(_LOOSE, 0.7 * np.median(fits))
        peers.put(values, np.where(is_known, lags / (peers.fps or np.nan), np.nan))
        peers.put(reasons, np.where(is_known, "it has no frame rate", _NOT_FOLLOWED))
        middle, spread = map(float, usual(lags[is_known]))
        limit = max(_LEAST_SHIFT_ROWS, peers.rows_in(_LEAST_SHIFT_SECONDS), 6 * spread)
        for place, row in peers.suspects(is_known & (np.abs(lags - middle) > limit)):
            lag, field = float(lags[place]), peers.joints[pairing.actions[0]].field
            text = (
                f"the state is {_apart(peers, lag)} {field}, and {_apart(peers, middle)} it in the usual episode, "
                f"so the actions are {abs(lag - middle):.0f} steps {'early' if lag > middle else 'late'}"
            )
            suspects[row] = Evidence(text, field, lag=round(lag / peers.fps, 4) if peers.fps else None)
    return Verdict(values, suspects, reasons)


def _apart(peers: Peers, lag: float) -> str:
    return f"{peers.duration(abs(lag))} {'ahead of' if lag < -0.5 else 'behind'}"


def _judge_error(summaries: Summaries) -> Verdict:
    values = np.full(len(summaries), np.nan)
    for peers, number, pairing in summaries.once(_followed):
        moments = np.nan_to_num(peers[f"moments{number}"][:, :, : len(pairing.actions)].astype(np.float64))
        fits = np.median(moments[:, 4], axis=0)
        if (counted := fits >= _LOOSE).any():
            errors = _errors(*moments[:, :, counted].transpose(1, 0, 2))
            peers.put(values, np.where(moments.any(axis=(1, 2)), errors, np.nan))
    return Verdict(values, reasons=_NOT_FOLLOWED)


def _errors(command: Array, state: Array, command_spread: Array, state_spread: Array, correlation: Array) -> Array:
    """The usual episode gives the gain and the offset from a command to its state, so their units may differ."""
    gain = np.median(ratio(state_spread, command_spread), axis=0)
    offsets, wanted = state - gain * command, gain * command_spread
    squares = (offsets - np.median(offsets, axis=0)) ** 2 + state_spread**2 + wanted**2
    squares -= 2 * correlation * state_spread * wanted
    squares = ratio(squares.clip(0), np.median(state_spread, axis=0) ** 2)
    # Joints that usually follow loosely, such as those that only drift, count for less.
    return np.asarray(np.sqrt(np.average(squares, axis=1, weights=1 / np.median(squares, axis=0).clip(0.01) ** 2)))


_BOTH = (_roles.STATE, _roles.ACTION)
TRACKING_ERROR = Score(
    "tracking_error",
    "ratio",
    "How far the state is from what was commanded, over its standard deviation in the usual episode.",
    _BOTH,
    _measure,
    _judge_error,
)
ACTION_LAG = Score(
    "action_lag",
    "seconds",
    "The time by which the state trails its command.",
    _BOTH,
    _measure,
    _judge_lag,
    Suspect("action_lag", "actions out of step"),
    worst="far",
)
