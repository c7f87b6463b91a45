"""Spares the tests some work that Beam would repeat for each small job."""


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
