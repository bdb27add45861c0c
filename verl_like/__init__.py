"""Fast, exact reinforcement learning post-training for language models."""
