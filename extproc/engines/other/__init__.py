"""The adapters for engines that are neither vLLM nor SGLang."""
