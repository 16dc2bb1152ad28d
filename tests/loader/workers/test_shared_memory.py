import random

from shardkit.processes.shared_memory import Arena


def test_slots_never_overlap_and_memory_is_reused():
    rng, arena, held, highest = random.Random(0), Arena(), [], 0
    for number in range(2000):
        offset, slot = arena.allocate(rng.choice([1, 5000, 70_000, 1_100_000]))
        slot[:] = number % 251
        held.append((slot[::2], number % 251))  # A view alone must keep the slot.
        highest = max(highest, offset + len(slot))
        if len(held) > 20:
            view, value = held.pop(rng.randrange(len(held)))
            assert (view == value).all()
    arena.close()
    assert highest < 25 << 20 and all((view == value).all() for view, value in held)


def test_slots_survive_the_arena_growing():
    arena = Arena()
    _, small = arena.allocate(10)
    small[:] = 7
    _, large = arena.allocate(1 << 30)
    large[-1] = 9
    assert small.sum() == 70 and large[-1] == 9
    arena.close()
