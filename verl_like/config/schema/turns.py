"""`rollout.multi_turn.*`"""

from verl_like.config.schema.base import Section


class MultiTurnConfig(Section):
    pass
