"""Tools and environments for tests. The first few are one task in every form: find out a digit, then say it."""

import asyncio
import functools
import os
import random
import sqlite3
import sys
import threading
import time
import zlib
from pathlib import Path
from typing import Literal


def peek(box: int = 0) -> int:
    """Looks into a box.

    Args:
        box: Its number.
    """
    return 7


class WithTools:
    def __init__(self, ground_truth):
        self._database = sqlite3.connect(":memory:")  # works only in the thread that opened it
        self._truth, self._said = ground_truth, None

    def peek(self):
        """Looks into the box."""
        return self._database.execute("select ?", [self._truth]).fetchone()[0]

    def respond(self, reply):
        self._said = reply

    def reward(self):
        return self._said == self._truth

    def close(self):
        self._database.close()


class Talking:
    done = False

    def __init__(self, ground_truth):
        self._truth = ground_truth

    async def respond(self, reply):
        self.done = reply == self._truth
        return self._truth

    async def reward(self):
        return {"score": self.done}


async def talking(reply, ask, ground_truth):
    return await ask(ground_truth) == ground_truth


def said_the_truth(turns, ground_truth):
    return turns[-1]["content"] == ground_truth


def repeat(text: str, times: int = 1, case: Literal["lower", "upper"] = "lower") -> str:
    return (text.upper() if case == "upper" else text) * times


async def endless(reply, ask):
    replies = []
    while reply is not None:
        replies.append(reply)
        reply = await ask("go on")
    return {"score": 1, "replies": replies}


def misbehave(how: str) -> str:
    time.sleep(0.2)  # so that neighbours are in the middle of a call
    if how == "raise":
        raise ValueError("out of order")
    if how == "exit":
        sys.exit(2)
    if how == "stop":
        next(iter(()))
    if how == "die":
        os._exit(3)
    time.sleep(60 * (how == "hang"))
    return "fine"


class Counting:
    """Its reward is right only if it has seen each reply once."""

    def __init__(self, repeats=True):
        self._count, self._salt = 0, "" if repeats else f"{random.getrandbits(32):010}"

    def respond(self, reply):
        self._count += 1
        return None if reply == "end" else misbehave(reply) + self._salt

    def reward(self):
        return self._count


async def counting(reply, ask):
    count = 1
    while reply != "end":
        await asyncio.sleep(60 if reply == "hang" else 0.2)
        reply, count = await ask(misbehave(reply) if reply != "ok" else "fine"), count + 1
    return count


_meeting = threading.Barrier(12)


def meet() -> str:
    _meeting.wait(10)
    return "met"


class Closing:
    def __init__(self, folder, seed):
        self._file = Path(folder, f"{seed} {random.random()}")

    def respond(self, reply):
        return misbehave(reply)

    def close(self):
        self._file.touch()


class Chatty:
    """Answers anything, with a repeatable reward that varies."""

    def __init__(self):
        self._heard = ""

    def peek(self):
        """Looks into the box."""
        self._heard += "!"
        return len(self._heard) % 4

    def respond(self, reply):
        self._heard += reply
        return "12"

    def reward(self):
        return zlib.crc32(self._heard.encode()) % 100 / 100


class Box:
    """Nothing in the prompt tells its digit."""

    def __init__(self, ground_truth):
        self._digit, self._said, self._has_looked = ground_truth, "", False

    def peek(self):
        """Looks into the box."""
        self._has_looked = True
        return self._digit

    def respond(self, reply):
        self._said = reply

    def reward(self):
        is_right = self._said == self._digit
        return {"score": is_right + 0.5 * (self._has_looked and self._said.isdigit()), "acc": is_right}


class Deck:
    def __init__(self, cards):
        self._cards = cards

    @functools.cache  # noqa: B019
    def draw(self):
        return self._cards.pop()

    @classmethod
    def double(cls, number: int):
        return 2 * number
