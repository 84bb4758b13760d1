"""How SGLang reads a request. It has the same templates and vocabularies as vLLM, but rules of its own."""
