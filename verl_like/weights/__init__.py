"""How weights get from the learner to engines on other devices."""
