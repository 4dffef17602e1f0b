"""From text to batches: corpora, vocabularies and the token store."""
