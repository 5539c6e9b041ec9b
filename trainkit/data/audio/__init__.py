"""Speech: clips with their transcripts, and encoding them."""
