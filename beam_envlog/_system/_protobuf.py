"""The little of protobuf's wire format that is written from Python."""


def varint(value: int) -> bytes:
    if value < 128:
        return bytes((value,))
    encoded = bytearray()
    while value >= 128:
        encoded.append(value & 127 | 128)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def prefix(number: int, size: int) -> bytes:
    """The tag and length that go before a field of `size` bytes."""
    return varint(number << 3 | 2) + varint(size)
