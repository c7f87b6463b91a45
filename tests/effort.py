"""How much the tests sweep. `.ci/runners thorough` runs the sweeps in full, and other runs a fixed part of each."""

import os

IS_THOROUGH = bool(os.environ.get("BEAM_ENVLOG_THOROUGH"))


def example_count(in_full):
    return in_full if IS_THOROUGH else in_full // 3


def remember_dofn_specs():
    """Beam inspects every method of a DoFn each time that it meets one, which is a fifth of a small job."""
    from apache_beam.transforms import userstate

    inspect, known = userstate.get_dofn_specs, {}

    def get_dofn_specs(dofn):
        if not type(dofn).__module__.startswith("beam_envlog"):
            return inspect(dofn)
        if type(dofn) not in known:
            known[type(dofn)] = inspect(dofn)
        return known[type(dofn)]

    userstate.get_dofn_specs = get_dofn_specs
