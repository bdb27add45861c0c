"""Loading transformers models, and what engine and learner share in running them."""
