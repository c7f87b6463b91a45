"""Reads the groups of an action from the configuration of robosuite's controllers."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from beam_envlog._formats._shared._hdf5_meaning import Part, Widths, laid_out
from beam_envlog._model._groups import ABSOLUTE, DELTA, VELOCITY, Groups

_NOT_SETTLED = (KeyError, TypeError, ValueError, AttributeError)
_JOINTS = {"Panda": 7, "Sawyer": 7, "IIWA": 7, "Jaco": 7, "Kinova3": 7, "Baxter": 7, "XArm7": 7, "UR5e": 6}
_TWO_ARMED = ("Baxter", "GR1", "Tiago")
_MOBILE = ("Omron", "Mobile")
_HYBRID = "HYBRID_MOBILE_BASE"  # Its action ends with a number that says whether the base or the arm is driven.
_KITCHEN_ORDER = ("right", "right_gripper", "base", "torso")  # RoboCasa sets this, whatever a file says.
_OSC_OUTPUT = (0.05, 0.05, 0.05, 0.5, 0.5, 0.5)  # This is robosuite's default.


class Evidence(NamedTuple):
    """What the demos show."""

    widths: Widths
    is_kitchen: bool
    holds_poses: bool  # The actions are poses, whatever the controller was when they were recorded.


class _Robot(NamedTuple):
    model: str
    number: int
    prefix: str  # It starts the names of its groups.
    has_grippers: bool
    evidence: Evidence

    def parts(self, config: Mapping[str, Any]) -> list[Part]:
        """Up to robosuite 1.4, each gripper follows its arm. In a composite controller, the grippers come last."""
        is_composite = "body_parts" in config
        if is_composite and (config["type"] not in ("BASIC", _HYBRID) or config.get("control_delta") is False):
            raise ValueError
        own = {**config["body_parts"], **config["body_parts"].get("arms", {})} if is_composite else {}
        has_two = self.model.startswith(_TWO_ARMED) or (not self.model and "left" in own)
        parts, grippers = dict[str, list[Part]](), dict[str, list[Part]]()
        for side in [side for side in own or ("right", "left") if side == "right" or (has_two and side == "left")]:
            prefix = f"{self.prefix}{side}_" if has_two else self.prefix
            parts[side] = self._arm(own[side] if is_composite else config, prefix, 1 + has_two)
            gripper = Part(f"{prefix}gripper", int(self.has_grippers), ABSOLUTE)
            (grippers if is_composite else parts)[f"{side}_gripper"] = [gripper]
        parts |= grippers
        order = (config.get("composite_controller_specific_configs") or {}).get("body_part_ordering")
        if not (self.model.endswith(_MOBILE) or config["type"] == _HYBRID):
            return [part for name in order or parts for part in parts.get(name, ())]
        parts["base"] = [Part(f"{self.prefix}base", 3, VELOCITY)]
        parts["torso"] = [Part(f"{self.prefix}torso", 1, _kind(own["torso"]) if "torso" in own else None)]
        mode = Part(f"{self.prefix}base_mode", int(config["type"] != "BASIC"), ABSOLUTE)
        if order or self.evidence.is_kitchen or not is_composite:
            return [*(part for name in order or _KITCHEN_ORDER for part in parts.get(name, ())), mode]
        # Robosuite and RoboCasa agree only that the arm comes first.
        rest = sum(part.width for name in parts if name != "right" for part in parts[name])
        return [*parts["right"], Part(None, rest + mode.width)]

    def _arm(self, config: Mapping[str, Any], prefix: str, num_arms: int) -> list[Part]:
        if config.get("impedance_mode", "fixed") != "fixed":  # Gains are then a part of the action.
            raise ValueError
        name, kind = config["type"], _kind(config)
        if name in ("JOINT_POSITION", "JOINT_VELOCITY", "JOINT_TORQUE"):
            return [Part(f"{prefix}arm", self._num_joints(num_arms), kind)]
        kind = ABSOLUTE if self.evidence.holds_poses else kind
        position, rotation = (
            Part(f"{prefix}eef_position", 3, kind),
            Part(f"{prefix}eef_rotation", 3, kind, is_formless=True),
        )
        if name == "OSC_POSE" and (scale := _angle_scale(config) if kind == DELTA else 1.0):
            rotation = rotation._replace(rotation="rotvec", angle_scale=scale, is_formless=False)
        return {"OSC_POSITION": [position], "OSC_POSE": [position, rotation], "IK_POSE": [position, rotation]}[name]

    def _num_joints(self, num_arms: int) -> int:
        observed = (f"observation/robot{self.number}_joint_{name}" for name in ("pos", "pos_cos", "vel"))
        width = next(filter(None, map(self.evidence.widths.get, observed)), 0)
        return width // num_arms or _JOINTS[re.sub("|".join(_MOBILE), "", self.model)]


def _kind(config: Mapping[str, Any]) -> str | None:
    if config["type"].startswith("JOINT_VELOCITY"):
        return VELOCITY
    if config["type"] == "JOINT_TORQUE":
        return None
    is_delta = config.get("control_delta", True)
    kind = {"delta": DELTA, "absolute": ABSOLUTE}[config.get("input_type", "delta" if is_delta else "absolute")]
    if kind == DELTA and not is_delta:  # Versions of robosuite differ in which of the two they go by.
        raise ValueError
    return kind


def _angle_scale(config: Mapping[str, Any]) -> float | None:
    """It is None where the axes are scaled unlike each other, or about another point than zero."""
    ends = []
    for side, default in (("input", 1.0), ("output", _OSC_OUTPUT)):
        high = np.broadcast_to(np.array(config.get(f"{side}_max", default), float), 6)
        low = np.broadcast_to(np.array(config.get(f"{side}_min", -high), float), 6)
        if not (high[3] > 0 and (high[3:] == high[3]).all() and (low[3:] == -high[3]).all()):
            return None
        ends.append(float(high[3]))
    return ends[1] / ends[0]


def action_groups(arguments: Any, evidence: Evidence) -> Groups:
    """There are none where the file does not settle them, or the action has another width."""
    observed = {match[1] for name in evidence.widths if (match := re.match(r"observation/robot(\d+)_", name))}
    shows_gripper = any(name.endswith("gripper_qpos") for name in evidence.widths)
    with contextlib.suppress(*_NOT_SETTLED):
        configs, models = arguments["env_kwargs"]["controller_configs"], arguments["env_kwargs"].get("robots")
        count = len(configs) if isinstance(configs, list) else max(len(observed), 1)
        models = [models] if isinstance(models, str) else models or [""] * count
        configs = configs if isinstance(configs, list) else [configs] * len(models)
        for has_grippers in (True,) if shows_gripper else (True, False):
            parts = []
            for number, (model, config) in enumerate(zip(models, configs, strict=True)):
                prefix = f"robot{number}_" if len(models) > 1 else ""
                parts += _Robot(model, number, prefix, has_grippers, evidence).parts(config)
            if groups := laid_out(parts, evidence.widths["action"]):
                return groups
    return ()
