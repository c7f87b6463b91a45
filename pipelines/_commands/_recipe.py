"""Makes the recipe of a command from its flags, and from the file that they may name."""

from collections.abc import Mapping, Sequence

from beam_envlog._recipe import _flags
from beam_envlog._recipe._recipe import Given, Recipe
from beam_envlog._system._flags import Flag
from beam_envlog.errors import UsageError
from beam_envlog.operations import _registry
from beam_envlog.operations._registry import OperationFlag


def of_command(sources: Sequence[str], given: Mapping[str, Given]) -> Recipe:
    _check_companions(given)
    recipe = Recipe.of_flags(sources, given)
    if "recipe" in given:
        from beam_envlog._recipe import _loading

        recipe = _loading.load(given["recipe"].value, "run_code" in given).overridden_by(recipe)
    elif "run_code" in given:
        raise UsageError("--run-code does nothing without --recipe.")
    if not recipe.sources:
        cause = f"{recipe.file} lists no sources" if recipe.file else "Missing argument 'SOURCE...'"
        raise UsageError(f"{cause}. Name a log, a dataset, a folder with such, or a glob.")
    if "depends" in recipe.settings and not recipe.runs_user_code:
        raise UsageError("--depends does nothing without --map or --reader.")
    return recipe


def _check_companions(given: Mapping[str, Given]) -> None:
    values, users = {key: own.value for key, own in given.items()}, dict[Flag, list[OperationFlag]]()
    for declared, _ in _registry.operation_flags():
        for companion in declared.companions:
            users.setdefault(companion, []).append(declared)
    for companion, own in users.items():
        is_alone = companion.key in given and not any(declared.is_among(values) for declared in own)
        if is_alone and companion.key not in _flags.settings():
            operations = " or ".join(sorted(declared.spelling for declared in own))
            in_file = " A step of the recipe takes it only there." * ("recipe" in given)
            raise UsageError(f"{companion.name} does nothing without {operations}.{in_file}")
