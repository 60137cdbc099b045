"""Reading: any text that a user has becomes a lazy stream of records. No tokenizer is needed for it."""
