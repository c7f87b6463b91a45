"""What a file may claim, or a call ask for, before it is refused. docs/reliability.md states these."""

MAX_CHUNK_BYTES = 2**31 - 1  # This is also protobuf's limit on one record.
MAX_CHUNK_RECORDS = 2**27
MAX_TENSOR_BYTES = 2**31 - 1
MAX_NESTING = 64
MAX_FIELDS = 100_000
MAX_SPARSE_KEYS = 1000  # This limits a group in which each episode has a few keys of its own.
MAX_TABLE_ROWS = 2**32  # This limits a file that is one table of all steps.
MAX_METADATA_GROWTH = 64 << 20  # In all, the metadata of HDF5 sources may take this many bytes more than their files.
MAX_DATASET_VALUES = 2**21  # This limits the arrays of an HDF5 file that belong to no episode.
MAX_FRAME_SIDE = 16_384  # This limits the frames of a video.

# What a call may ask for.
MAX_IMAGE_SIDE = 8192
MAX_WINDOW_ROWS = 65_536  # This also limits the offsets of a sample, in number and in size.
MAX_STACKED_FRAMES = 1024
MAX_EXPRESSION_NODES = 400
MAX_EXPRESSION_ITEMS = 100_000  # This limits a text or list that an expression builds.
COPIES_IN_FLIGHT = 4  # This many copies of an episode exist between decoding and writing.
