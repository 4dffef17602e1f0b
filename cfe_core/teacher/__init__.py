"""What a language model thinks of the targets, in the tokens of the student."""
