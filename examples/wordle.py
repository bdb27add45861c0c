"""Wordle on TextArena: rollout.multi_turn.environment=examples/wordle.py:Wordle

`python examples/wordle.py FOLDER` writes the rows. It needs `pip install textarena` and NLTK's `words` corpus.
"""

import copy
import json
import random
import sys
from pathlib import Path
from unittest import mock

from nltk.corpus import words

RULES = (
    "Let's play Wordle. Find my secret five-letter English word in six guesses, one call of `guess` at a time, and "
    "never guess a word twice. Each letter is marked G if it is in the right place, Y if it belongs elsewhere in the "
    "word, and X if it does not."
)
SECRETS = [word for word in words.words("en-basic") if len(word) == 5 and word.islower()]
random.Random(0).shuffle(SECRETS)

# TextArena would ask NLTK's server for data on import and for each new game.
with mock.patch("nltk.download"):
    from textarena.envs.Wordle.env import WordleEnv

    # Its own list of secrets needs a part-of-speech tagger.
    with mock.patch.object(WordleEnv, "_load_word_list"):
        BLANK_GAME = WordleEnv()  # Copies share its dictionary, which takes a second to load.


class Wordle:
    def __init__(self, extra_info: dict) -> None:
        self._game = copy.copy(BLANK_GAME)
        self._game.word_list = [SECRETS[extra_info["game"] % len(SECRETS)]]
        self._game.reset(num_players=1)
        self.done = False

    def guess(self, word: str) -> str:
        """Makes a guess, and returns the marks of its letters.

        Args:
            word: A five-letter English word.
        """
        if self.done:
            return "The game is over."
        self._game.get_observation()  # the model has seen all of that
        self.done, _ = self._game.step(f"[{word.strip('[] ')}]")
        _, observations = self._game.get_observation()
        return observations[-1][1]

    def reward(self) -> dict[str, float]:
        """1 for a win, and the share that is right for a last guess. Giving up or two invalid moves in a row get 0."""
        rewards, players = self._game.close()
        score = rewards[0] if self.done and not players[0]["invalid_move"] else 0.0
        return {"score": score, "acc": score == 1}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    held_out = len(SECRETS) // 5
    for name, games, count in (("train", range(held_out, len(SECRETS)), 1000), ("test", range(held_out), 100)):
        rows = ({"prompt": RULES, "game": games[row % len(games)]} for row in range(count))
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
