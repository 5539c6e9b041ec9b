"""Finding, fetching, caching and opening files. Nothing here knows what is learnt from them."""
