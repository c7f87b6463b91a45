"""The files that hold recordings: MCAP, rosbag2 folders and ROS 1 bags."""

from beam_envlog._formats.ros.containers._opening import open_recording
from beam_envlog._formats.ros.containers._recording import Message, Recording, Topic

__all__ = ["Message", "Recording", "Topic", "open_recording"]
