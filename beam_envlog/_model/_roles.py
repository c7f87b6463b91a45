"""Decides what each field is. This is the only code that goes by a field's name or looks for that."""

import functools
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from beam_envlog._model import _images, _tree
from beam_envlog._model._block import Block
from beam_envlog._model._legend import FLAGS, Legend
from beam_envlog._model._picture_layout import PictureField, layout_of, white_of
from beam_envlog._model._tree import Path, Tree
from beam_envlog.errors import UsageError, _suggestion

STATE, ACTION, CAMERA, DEPTH = ROLES = ("state", "action", "camera", "depth")
NONE = "none"  # A field that is said to have this role is plain data.
PICTURES = (CAMERA, DEPTH)
OBSERVATION = "observation"
USUAL_FIELDS = {STATE: "observation/state", ACTION: "action"}  # One who makes a field of this name means that role.
Roles = dict[str, str]

# The first of these that names any field decides. A group stands for all of its vectors.
_STATES = (("observation/state",), ("state", "obs"), ("states",))
_WHOLE_STATE = re.compile(r"(.*/)?((robot_)?state|proprio(ception)?|agent_pos)", re.IGNORECASE)
_ACTIONS = (("action",), ("actions",))
_NO_STATE = re.compile(
    r"(.*[/_.])?(embeddings?|embed|tokens?|language|instruction|task|goal|(time)?stamps?|time|t|index|idx|id|ids|mask|"
    r"null|pad|valid|done|dones|success|terminal|terminated|truncated|rewards?|actions?|intrinsics?|extrinsics?)([/_.].*)?",
    re.IGNORECASE,
)
_NOT_OBSERVED = re.compile(r"next($|[/_])|source_|new_obs|(custom_data|infos?|return_to_go|step_type)($|/)")
_NEXT = re.compile(r"next($|[/_])|new_obs")
_MEASUREMENT = re.compile(r"depth|mask|seg(?!ment(?!ation))|disparity|semantic|instance|label", re.IGNORECASE)
_TOUCH = re.compile(r"tactile|taxel|touch|pressure", re.IGNORECASE)
_CAMERA = re.compile(r"im(g|age)|rgb|cam|pixel|frame|video|screen", re.IGNORECASE)
_GEOMETRY = re.compile(r"point|cloud|pcd|xyz|normal|flow|feat|embed|voxel|position|prob|heat", re.IGNORECASE)
_NO_POSITION = re.compile(r"vel|speed|acc|effort|torque|force|wrench|current|load|touch|tactile", re.IGNORECASE)
_TIME = re.compile(r"(.*/)?(source_)?(time|timestamps?)", re.IGNORECASE)
# These two decide what an episode's key is made of, and so must never change.
_BOOKKEEPING = re.compile(
    r"(.*[/_.])?(t|time|times|(time)?stamps?|time_?steps?|clock|secs?|nsecs?|index|indices|idx|id|ids|counter|seq|steps?|"
    r"episode|frame|step_type|is_first|is_last|is_terminal|is_null)(_(s|ms|us|ns|count|number|num))?"
    r"|(.*[/_.])?((time)?stamps?|task|instruction|language|embeddings?)([/_.].*)?",
    re.IGNORECASE,
)
_LEAST_PICTURE_SIDE = 8
_GRIPPER = re.compile(r"grip|finger|claw|jaw", re.IGNORECASE)


def of(block: Block) -> Roles:
    """For a block whose episodes share their columns."""
    return of_columns(block.legend, block.columns)


def of_columns(legend: Legend, columns: Tree) -> Roles:
    names = _tree.column_names(columns)
    return decided(legend, {name: _images.first_value(_tree.get(columns, path)) for path, name in names.items()})


def decided(legend: Legend, values: Mapping[str, Any]) -> Roles:
    """The role of each field that has one. `values` has a value of every field, in the order of the columns.

    What a reader or the user has said stands. But a field with the usual name for a role, of which nobody has said
    anything, was made to be all of that role.
    """
    said = {name: note.role for name, note in legend.notes if note.role and name in values}
    roles = {name: said.get(name) or picture_role(name, value) for name, value in values.items()}
    numbers = [name for name, value in values.items() if _is_numbers(value) and roles[name] not in PICTURES]
    for role, guess in ((ACTION, _actions), (STATE, _states)):
        if USUAL_FIELDS[role] in numbers and USUAL_FIELDS[role] not in said:
            roles = {name: None if own == role else own for name, own in roles.items()} | {USUAL_FIELDS[role]: role}
        elif role not in said.values():
            free = [name for name in numbers if said.get(name) or not roles[name]]
            vectors = [
                name for name in free if np.ndim(values[name]) < 2 or name in (OBSERVATION, *USUAL_FIELDS.values())
            ]
            guessed = guess(legend, vectors, any(_tree.is_within(name, [OBSERVATION]) for name in values))
            roles |= {name: role for name in guessed if name not in said}
    return {name: role for name, role in roles.items() if role and role != NONE}


def _is_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf" and value.size > 0


def _first_named(names: list[str], choices: Iterable[tuple[str, ...]]) -> list[str]:
    found = ([name for name in names if _tree.is_within(name, groups)] for groups in choices)
    return [name for name in next(filter(None, found), []) if not name.endswith("_is_null")]


def _actions(legend: Legend, vectors: list[str], has_observation: bool) -> list[str]:
    return _first_named(vectors, _ACTIONS)


def _states(legend: Legend, vectors: list[str], has_observation: bool) -> list[str]:
    """Without a field that is called the state, it is every vector that was observed, and is no time, id or goal."""
    if has_observation:
        observed = [name for name in vectors if _tree.is_within(name, [OBSERVATION])]
    else:
        observed = [name for name in vectors if may_be_observed(legend, name)]
    return (
        _first_named(observed, _STATES)
        or list(filter(_WHOLE_STATE.fullmatch, observed))[:1]
        or [name for name in observed if may_be_state(name)]
        or [name for name in vectors if name == STATE]
    )


def may_be_observed(legend: Legend, name: str) -> bool:
    """For a field outside the observation. It is not if it goes with the action, is an info, or is of another row."""
    return not (_tree.is_within(name, (*FLAGS, *legend.action_fields)) or _NOT_OBSERVED.match(name))


def may_be_state(name: str) -> bool:
    return not _NO_STATE.fullmatch(name)


def picture_role(name: str, value: Any) -> str | None:
    """For a field of which nothing is said. A mask has the role depth, as its values must not be blended either."""
    if not isinstance(value, np.ndarray | _images.EncodedImage) or len(value.shape) < 2:
        return None
    dtype, layout, is_file = np.dtype(value.dtype), layout_of(value.shape), not isinstance(value, np.ndarray)
    if not layout or dtype.kind not in "biuf" or not (is_file or layout.is_plausible):
        return None
    if _MEASUREMENT.search(name) and layout.channels != 4:
        return DEPTH
    if dtype == np.uint8:
        return None if _TOUCH.search(name) and layout.channels != 3 and not is_file else CAMERA
    is_named = bool(_CAMERA.search(name.rpartition("/")[2])) and not _GEOMETRY.search(name)
    if isinstance(value, np.ndarray) and dtype.kind != "b" and dtype != np.uint16:
        has_colour = layout.channels == 3 and layout.num_frames == 1 and not _GEOMETRY.search(name)
        may_be = has_colour or (is_named and (dtype.kind == "f" or layout.channels > 1))
        white = white_of(value) if may_be else None
        is_whole = white == 255 and bool((value == np.rint(value)).all())
        # One channel of metres or of class numbers may look like brightness, and colour does not.
        if white and (is_whole or white == 1 or is_named) and (layout.channels > 1 or is_whole or white == 1):
            return CAMERA
    is_one_channel = layout.is_usual and (layout.after == (1,) or (dtype == np.uint16 and not layout.after))
    return DEPTH if is_one_channel or (is_file and layout.channels == 1) else CAMERA if is_file else None


def pictures(legend: Legend, columns: Tree) -> dict[Path, PictureField]:
    """The cameras and depth maps. Unlike the state, each is what it is whatever other fields are read."""
    found: dict[Path, PictureField] = {}
    for path, name in _tree.column_names(columns).items():
        value, said = _images.first_value(_tree.get(columns, path)), legend.note(name).role
        if (role := said or picture_role(name, value)) in PICTURES:
            field = PictureField(
                name, role == DEPTH, bool(said), legend.rows == "windows", legend.note(name).is_grey_stack
            )
            found |= {path: field} if field.layout(value) else {}
    return found


def as_picture(legend: Legend, name: str, value: Any) -> PictureField:
    """For a field without such a role, which the user has named as pictures."""
    field = PictureField(name, False, False, legend.rows == "windows")
    if legend.note(name).role == NONE:
        raise UsageError(f"{name} has the role {NONE}, and is named in `image_fields=`. Leave one of the two out.")
    if not (layout := field.layout(value)):
        raise UsageError(f"{name} is not an image, as it has no height and width. Name only images.")
    is_named = bool(_MEASUREMENT.search(name)) and layout.channels != 4
    return field._replace(is_depth=is_named or (layout.channels == 1 and value.dtype != "uint8"))


def with_pictures_kept(block: Block, legend: Legend, columns: Tree) -> Legend:
    """For the block's fields in other shapes, in which its pictures might be taken for something else."""
    before, now = pictures(block.legend, block.columns), pictures(legend, columns)
    lost = [own for path, own in before.items() if path not in now or now[path].is_depth != own.is_depth]
    return stated(legend, {own.name: DEPTH if own.is_depth else CAMERA for own in lost}) if lost else legend


def fields(roles: Roles, *wanted: str) -> list[str]:
    return [name for name, role in roles.items() if role in wanted]


def stated(legend: Legend, roles: Mapping[str, str]) -> Legend:
    """The legend that says these roles. An empty one leaves the field's role to be decided."""
    changed = legend.with_notes({name: legend.note(name)._replace(role=role) for name, role in roles.items()})
    moves = [name for name in fields(dict(roles), ACTION) if not _tree.is_within(name, legend.action_fields)]
    return changed.replace(action_fields=(*legend.action_fields, *moves))


def checked(roles: Mapping[str, str]) -> Roles:
    given = {name: str(role).lower() for name, role in dict(roles).items()}
    for role in (role for role in given.values() if role not in (*ROLES, NONE)):
        raise UsageError(f"{role!r} is no role. {_suggestion(role, (*ROLES, NONE))}")
    return given


def overruled(legend: Legend, columns: Tree, given: Roles) -> Legend:
    """For what the user says of fields or groups. No other field's role changes by it."""
    names, before = _tree.column_names(columns), of_columns(legend, columns)
    said = {names[path]: role for field, role in given.items() for path in _tree.chosen_paths(columns, [field])}
    for path, name in names.items():
        value, role = _images.first_value(_tree.get(columns, path)), said.get(name)
        if role in (STATE, ACTION) and not _is_numbers(value):
            raise UsageError(f"{name} does not hold numbers, so it cannot be the {role}.")
        if role in PICTURES and not (
            isinstance(value, _images.EncodedImage) or (_is_numbers(value) and np.ndim(value) > 1)
        ):
            raise UsageError(f"{name} holds no pictures, so it cannot have the role {role}.")
    legend = stated(legend, said)
    # Of the state that was only guessed from many vectors, the user has now said which it is.
    is_guess = len(fields(before, STATE)) > 1 and not any(
        legend.note(name).role for name in fields(before, STATE) if name not in said
    )
    kept = {
        name: role
        for name, role in before.items()
        if name not in said and not (is_guess and role == STATE and STATE in said.values())
    }
    now = of_columns(legend, columns)
    if any(now.get(name) != role for name, role in (kept | said).items() if role != NONE):
        legend = stated(legend, {name: role for name, role in kept.items() if role not in PICTURES})
    gained = of_columns(legend, columns).keys() - kept.keys() - said.keys()
    return stated(legend, dict.fromkeys(gained, NONE))


def with_state(legend: Legend, state: Iterable[str], vectors: Iterable[str]) -> Legend:
    """For a reader that knows the state. Its other observed `vectors` do not take the place of one that is dropped."""
    return stated(legend, dict.fromkeys(vectors, NONE) | dict.fromkeys(state, STATE))


def carried(roles: Roles, legend: Legend, columns: Tree) -> Legend:
    """For fields that have been given other names. `roles` has what they were, by their new names."""
    usual = {name: role for role, name in USUAL_FIELDS.items()}
    now = of_columns(legend, columns)
    lost = {
        role
        for name, role in roles.items()
        if name not in usual and now.get(name) != role and (role, now.get(name)) != (CAMERA, DEPTH)
    }
    return stated(legend, {name: role for name, role in roles.items() if role in lost and name not in usual})


def is_of_next_step(name: str) -> bool:
    """Whether the field shows what a row's action led to, which a policy must not be given."""
    return bool(_NEXT.match(name))


def is_gripper(name: str) -> bool:
    """Whether a group or a dimension of this name opens and closes a hand."""
    return bool(_GRIPPER.search(name))


def may_be_position(name: str) -> bool:
    """Whether nothing in this name of a field, a group or a dimension says that it is a speed or a force."""
    return not _NO_POSITION.search(name)


def is_whole_observation(legend: Legend, name: str) -> bool:
    """Whether it is the state only for being all that was observed, as in Gym, where it holds velocities too."""
    return name == OBSERVATION and not legend.note(name).role


def is_time(name: str) -> bool:
    return bool(_TIME.fullmatch(name))


@functools.lru_cache(maxsize=4096)
def is_bookkeeping(name: str) -> bool:
    """Whether a field is a time, a counter, a flag or a form of the task, which a copy of an episode may have
    changed.
    """
    return bool(_BOOKKEEPING.fullmatch(name))


def has_shape_of_picture(shape: tuple[int, ...]) -> bool:
    return any(min(sides) >= _LEAST_PICTURE_SIDE for sides in itertools.pairwise(shape))
