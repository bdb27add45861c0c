"""Graders, user reward functions, and the processes that run them.

Every reward process imports this package, so it imports nothing heavy.
"""

from verl_like.rewards.maths import grade_math

__all__ = ["grade_math"]
