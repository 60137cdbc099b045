"""Error-feedback rounding: each weight's error is made up for by the weights rounded after it."""
