"""vLLM and SGLang, reached over HTTP: servers that we start, and stock ones that someone else runs."""
