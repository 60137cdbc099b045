"""What a model will weigh and how it divides between ranks, worked out without its weights."""
