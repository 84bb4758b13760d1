"""The prompt formats that vLLM renders in code, and the choice between them and a Jinja template."""
