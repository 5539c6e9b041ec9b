"""The one engine that generates text, for `sample`, `chat`, evaluation and the server. It has no network code."""
