"""The damage that the fuzzer does."""

_BYTES = (0, 1, 2, 3, 4, 0x0F, 0x10, 0x11, 0x22, 0x44, 0x7F, 0x80, 0xD0, 0xD9, 0xDA, 0xFE, 0xFF)
_INTEGERS = (0, 1, -1, 2, 7, 8, 255, 65535, 65536, 2**30, 2**31 - 1, -(2**31))


def mutate(rng, data, *, start=0, stop=None, resize=True):
    """A copy with a few changes between `start` and `stop`."""
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 1, 2, 3, 8))):
        end = min(len(data), stop or len(data))
        if end <= start:
            break
        at, length = rng.randrange(start, end), rng.choice((1, 2, 4, 8, 64))
        length = min(length, end - at)
        match rng.randrange(9 if resize else 6):
            case 0:
                data[at] ^= 1 << rng.randrange(8)
            case 1:
                data[at] = rng.choice(_BYTES)
            case 2:
                data[at] = (data[at] + rng.choice((-1, 1))) % 256
            case 3:
                data[at : at + length] = rng.randbytes(length)
            case 4:
                data[at : at + length] = rng.choice((b"\0", b"\xff", b"7")) * length
            case 5:
                source = rng.randrange(len(data) - length + 1)
                data[at : at + length] = data[source : source + length]
            case 6:
                del data[at : at + length]
            case 7:
                data[at:at] = rng.choice((rng.randbytes(length), bytes((0xFF, rng.choice(_BYTES)))))
            case 8:
                del data[at:]
    return bytes(data)


def integer(rng, usual, *, odds=0.05):
    """`usual`, or now and then a neighbour or an extreme that fits a C int."""
    return rng.choice((*_INTEGERS, usual - 1, usual + 1)) if rng.random() < odds else usual
