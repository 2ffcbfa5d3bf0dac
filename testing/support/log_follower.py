"""Reads all the lines that the reporter's log follower has."""


def drain(follower, now=0.0, in_use=()):
    lines = list(follower.read(now, in_use))
    while not follower.drained:
        lines += follower.read(now, in_use)
    return [line.content for line in lines]
