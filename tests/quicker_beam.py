"""Spares the tests some work that Beam would repeat for each small job."""

import functools
import types


def remember_signatures():
    """Beam inspects every method of a DoFn each time that it meets one, which is a quarter of a small job."""
    from apache_beam.transforms import core, userstate

    arguments_of, specs_of, known = core.get_function_args_defaults, userstate.get_dofn_specs, {}

    @functools.lru_cache(maxsize=1024)
    def of_method(function):
        return arguments_of(types.MethodType(function, object()))

    def get_function_args_defaults(function):
        is_method = isinstance(function, types.MethodType) and isinstance(function.__func__, types.FunctionType)
        return tuple(map(list, of_method(function.__func__))) if is_method else arguments_of(function)

    def get_dofn_specs(dofn):
        if not type(dofn).__module__.startswith("beam_envlog"):
            return specs_of(dofn)
        if type(dofn) not in known:
            known[type(dofn)] = specs_of(dofn)
        return known[type(dofn)]

    core.get_function_args_defaults, userstate.get_dofn_specs = get_function_args_defaults, get_dofn_specs
