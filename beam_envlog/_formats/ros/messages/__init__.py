"""The messages of a topic as the values of a field, in any encoding.

`decoder(topic, path="", example=None)` gives a `Decoder`, and `default_path(topic, example=None)` says whether and
by which path a topic is a field by default. The example is any message of the topic. It tells a camera from a depth
map, and shows the fields of JSON that has no schema.
"""

from beam_envlog._formats.ros.messages._choosing import decoder, default_path, stamper
from beam_envlog._formats.ros.messages._decoder import JOINTS, NUMBERS, PICTURE, TEXT, VIDEO, Data, Decoder

__all__ = ["JOINTS", "NUMBERS", "PICTURE", "TEXT", "VIDEO", "Data", "Decoder", "decoder", "default_path", "stamper"]
