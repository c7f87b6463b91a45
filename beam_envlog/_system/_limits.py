"""What a file may claim before it is refused. docs/reliability.md states these."""

MAX_CHUNK_BYTES = 2**31 - 1  # also protobuf's limit on one record
MAX_CHUNK_RECORDS = 2**27
MAX_TENSOR_BYTES = 2**31 - 1
MAX_NESTING = 64
MAX_FIELDS = 100_000
