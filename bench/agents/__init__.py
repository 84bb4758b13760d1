"""What an agent's turns cost with real chat templates and tokenizers."""
