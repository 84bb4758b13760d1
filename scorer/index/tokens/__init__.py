"""The index for engines whose page is one token, as SGLang's is by default."""
